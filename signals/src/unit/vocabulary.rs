//! The words that units are made of.

use unicode_normalization::UnicodeNormalization;

const KG_PER_LB: f64 = 0.453_592_37;

/// ISO 4217 codes, by the power of ten that is nearest to their number per euro. That serves to
/// judge whether a price is plausible, never to convert one.
pub const CURRENCIES: [&str; 4] = [
    "AUD BAM BGN CAD CHF EUR GBP NZD SGD USD",
    "AED BRL CNY CZK DKK HKD HRK ILS MDL MXN MYR NOK PLN RON SAR SEK ZAR",
    "INR ISK JPY MKD PHP RSD RUB THB TWD UAH",
    "CLP HUF KRW",
];

/// What a sign such as `$` or `ct` says of the currency.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sign {
    /// What it means unless something else names the currency.
    pub usually: Option<&'static str>,
    pub could_be: &'static str,
}

pub const DOLLARS: Sign =
    Sign { usually: Some("USD"), could_be: "USD AUD CAD HKD NZD SGD TWD MXN" };
pub const CROWNS: Sign = Sign { usually: None, could_be: "SEK NOK DKK ISK" };
const CENTS: Sign = Sign { usually: None, could_be: "EUR USD AUD CAD CHF HKD NZD SGD ZAR" };

/// Puts the breaks between words where they belong.
const RESPELLINGS: [(&str, &str); 8] = [
    // A spreadsheet that saves as Windows-1252 turns the subscript of CO₂ into a question mark.
    ("gco eq", "gco2eq"),
    ("co2", " co2"),
    ("k wh", "kwh"),
    ("m wh", "mwh"),
    ("perkwh", " kwh"),
    ("permwh", " mwh"),
    ("price", "price "),
    ("us cent", "usd cent"),
];

/// Lower-case words, with each currency sign a word of its own and `gCO2eq` in two.
pub fn words(text: &str) -> Vec<String> {
    let mut spaced = String::new();
    for letter in text.nfkc().flat_map(char::to_lowercase) {
        match letter {
            '€' | '$' | '£' | '¢' | '円' => spaced.extend([' ', letter, ' ']),
            _ if letter.is_alphanumeric() => spaced.push(letter),
            _ => spaced.push(' '),
        }
    }
    let spaced = RESPELLINGS.iter().fold(spaced, |text, (from, to)| text.replace(from, to));
    spaced.split_whitespace().map(String::from).collect()
}

pub fn is_filler(word: &str) -> bool {
    word.starts_with("co2") || matches!(word, "per" | "pro" | "par" | "je" | "e" | "eq")
}

/// Units of what is often listed beside prices: power, fuel and weather.
pub fn is_other_unit(word: &str) -> bool {
    const UNITS: &str =
        "kw mw gw kva mva kvar mvar wh gwh twh watt watts hz kv mmbtu therm gj m2 m3";
    UNITS.split(' ').any(|unit| unit == word)
}

pub fn per_mwh(word: &str) -> Option<f64> {
    match word {
        "mwh" | "mwhr" => Some(1.0),
        "kwh" | "kwhr" => Some(1000.0),
        _ => None,
    }
}

pub fn kilograms(word: &str) -> Option<f64> {
    match word {
        "g" | "gram" | "grams" => Some(0.001),
        "kg" => Some(1.0),
        "t" | "tonne" | "tonnes" => Some(1000.0),
        "lb" | "lbs" => Some(KG_PER_LB),
        _ => None,
    }
}

pub fn currency(word: &str) -> Option<&'static str> {
    match word {
        "€" | "euro" | "euros" | "eurocent" | "eurocents" | "eurct" => Some("EUR"),
        "£" => Some("GBP"),
        "円" | "yen" => Some("JPY"),
        "zł" => Some("PLN"),
        "kč" => Some("CZK"),
        _ => CURRENCIES
            .iter()
            .flat_map(|codes| codes.split(' '))
            .find(|c| c.eq_ignore_ascii_case(word)),
    }
}

/// If `word` is a hundredth of a currency: of which.
pub fn hundredth(word: &str) -> Option<Sign> {
    let only = |code| Sign { usually: Some(code), could_be: code };
    match word {
        "ct" | "cent" => Some(Sign { usually: Some("EUR"), ..CENTS }),
        "c" | "cts" | "cents" | "centimes" => Some(CENTS),
        "eurocent" | "eurocents" | "eurct" | "snt" => Some(only("EUR")),
        "p" | "pence" => Some(only("GBP")),
        "rp" | "rappen" => Some(only("CHF")),
        "¢" => Some(DOLLARS),
        "öre" => Some(Sign { usually: Some("SEK"), ..CROWNS }),
        "øre" | "ore" => Some(CROWNS),
        _ => None,
    }
}
