"""A generated task that is easy to judge by eye: dates in many spellings, to ISO form."""

import datetime
import random

from chargpt.corpus.readers.source import Pair

DATES = "builtin:dates"
FIRST_DAY, LAST_DAY = datetime.date(1900, 1, 1), datetime.date(2099, 12, 31)
DATE_COUNT, SPELLINGS_PER_DATE = 20_000, 2
# Written out, because strftime's names follow the locale.
MONTHS = (
    "January", "February", "March", "April", "May", "June",
    "July", "August", "September", "October", "November", "December",
)  # fmt: skip
WEEKDAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")


def spellings(date: datetime.date) -> list[str]:
    year, day = date.year, date.day
    month, weekday = MONTHS[date.month - 1], WEEKDAYS[date.weekday()]
    ordinal = f"{day}{'th' if 10 < day < 14 else {1: 'st', 2: 'nd', 3: 'rd'}.get(day % 10, 'th')}"
    return [
        f"{month} {day}, {year}",
        f"{day} {month} {year}",
        f"{month[:3]} {day}, {year}",
        f"{day} {month[:3].lower()} {year}",
        f"{day:02}-{month[:3].upper()}-{year}",
        f"{month} {ordinal}, {year}",
        f"the {ordinal} of {month} {year}",
        f"{weekday}, {month} {day}, {year}",
        f"{weekday[:3]} {day} {month[:3]} {year}",
        f"{date.month}/{day}/{year}",  # slashes put the month first, dots the day
        f"{day:02}.{date.month:02}.{year}",
        f"{year}/{date.month}/{day}",
    ]


def date_pairs() -> list[Pair]:
    generator = random.Random(0)
    days = generator.sample(range(FIRST_DAY.toordinal(), LAST_DAY.toordinal() + 1), DATE_COUNT)
    return [
        Pair(spelling, date.isoformat())
        for date in map(datetime.date.fromordinal, days)
        for spelling in generator.sample(spellings(date), SPELLINGS_PER_DATE)
    ]
