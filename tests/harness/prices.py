"""Price files, as site staff drop them."""

from datetime import UTC, datetime, timedelta


def hourly(start, prices, column="price_eur_per_mwh"):
    rows = (
        f"{start + timedelta(hours=hour):%FT%TZ},{price}\n" for hour, price in enumerate(prices)
    )
    return f"start_utc,{column}\n" + "".join(rows)


def flat(price):
    """From an hour ago, for two days."""
    start = datetime.now(UTC).replace(minute=0, second=0) - timedelta(hours=1)
    return hourly(start, [price] * 48)


def drop(site, text):
    folder = site.home / "signals"
    folder.mkdir(exist_ok=True)
    (folder / "prices.csv").write_text(text)
