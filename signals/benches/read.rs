//! How long one year and ten years of quarter-hours take to read, in four layouts.

use divan::Bencher;
use ebbtide_signals::{Options, read};
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp};

const YEARS: [usize; 2] = [1, 10];
const QUARTER_HOUR: SignedDuration = SignedDuration::from_mins(15);

fn main() {
    divan::Divan::default().sample_count(10).config_with_args().main();
}

/// Each quarter-hour's start and price.
fn quarter_hours(years: usize) -> impl Iterator<Item = (Timestamp, f64)> {
    let first: Timestamp = "2016-01-01T00:00Z".parse().expect("a time");
    let price = |index: i32| f64::from(index % 1009 * 37 % 30_000 - 2000) / 100.0;
    (0..).take(years * 365 * 96).map(move |index| (first + QUARTER_HOUR * index, price(index)))
}

fn bench(bencher: Bencher, years: usize, file: &str, series: Option<&str>) {
    let options =
        Options { series: Vec::from_iter(series.map(String::from)), ..Options::default() };
    bencher.bench(|| {
        let reading = read(file.as_bytes(), &options).expect("the file is valid");
        assert_eq!(reading.series[0].signal.intervals().len(), years * 365 * 96);
    });
}

#[divan::bench(args = YEARS)]
fn plain_table(bencher: Bencher, years: usize) {
    let rows: String = quarter_hours(years).map(|(at, price)| format!("{at},{price}\n")).collect();
    bench(bencher, years, &format!("time,price (EUR/MWh)\n{rows}"), None);
}

/// Local times, decimal commas and 17 zones.
#[divan::bench(args = YEARS)]
fn smard(bencher: Bencher, years: usize) {
    let berlin = TimeZone::get("Europe/Berlin").expect("a zone");
    let local = |at| berlin.to_datetime(at).strftime("%d.%m.%Y %H:%M").to_string();
    let zones = (1..=17).map(|zone| format!(";Zone {zone} [€/MWh] Originalauflösungen"));
    let rows = quarter_hours(years).map(|(at, price)| {
        let prices = format!(";{price:.2}").replace('.', ",").repeat(17);
        format!("\n{};{}{prices}", local(at), local(at + QUARTER_HOUR))
    });
    let file = format!("Datum von;Datum bis{}\n", String::from_iter(zones.chain(rows)));
    bench(bencher, years, &file, Some("Zone 9"));
}

#[divan::bench(args = YEARS)]
fn awattar_json(bencher: Bencher, years: usize) {
    let records = quarter_hours(years).map(|(at, price)| {
        let (start, end) = (at.as_millisecond(), (at + QUARTER_HOUR).as_millisecond());
        format!(
            r#"{{"start_timestamp": {start}, "end_timestamp": {end},
            "marketprice": {price}, "unit": "Eur/MWh"}}"#
        )
    });
    bench(bencher, years, &format!(r#"{{"data": [{}]}}"#, Vec::from_iter(records).join(",")), None);
}

#[divan::bench(args = YEARS)]
fn entsoe_xml(bencher: Bencher, years: usize) {
    let all = Vec::from_iter(quarter_hours(years));
    let days = all.chunks(96).map(|day| {
        let (start, end) = (day[0].0, day[95].0 + QUARTER_HOUR);
        let points = day.iter().zip(1..).map(|((_, price), position)| {
            format!("<Point><position>{position}</position><price.amount>{price}</price.amount></Point>\n")
        });
        format!(
            "<TimeSeries><currency_Unit.name>EUR</currency_Unit.name>
            <price_Measure_Unit.name>MWH</price_Measure_Unit.name><curveType>A03</curveType>
            <Period><timeInterval><start>{start}</start><end>{end}</end></timeInterval>
            <resolution>PT15M</resolution>{}</Period></TimeSeries>",
            String::from_iter(points)
        )
    });
    let days = String::from_iter(days);
    let file =
        format!("<Publication_MarketDocument><type>A44</type>{days}</Publication_MarketDocument>");
    bench(bencher, years, &file, None);
}
