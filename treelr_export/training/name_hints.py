"""What a column's name says about its values: an ID, a quantity or a time."""

import re


def _words_of(text: str) -> frozenset[str]:
    return frozenset(text.split())


_ID = _words_of("id ids uid uuid guid key hash code sku number no idx")
_ENTITY = _words_of("user ad item account customer client campaign creative site app device session product phone ip")
_QUANTITY = _words_of(
    "amount amt cents micros price cost revenue sales spend income salary balance budget limit total sum count "
    "bytes size volume views population duration elapsed latency since until per to"
)
_DATE = _words_of("date datetime timestamp epoch dob birthdate birthday datum fecha 日期 时间戳")
_TIME = _DATE | _words_of(
    "time ts dt ds at when created hour day week month period unix unixtime utc yyyymm yearmonth ym vintage cohort 时间"
)
# Dates of something other than the row: of a person, a deadline, or what happened before or after.
OTHER_EVENT_WORDS = _words_of(
    "birth born dob birthdate birthday expiry expires expiration due maturity last next previous prev first earliest "
    "end ended closed updated modified attributed conversion converted cancelled canceled churn"
)


def words(name: str) -> list[str]:
    """The lowercase words of a name.

    Examples
    --------
    >>> words("userID"), words("click_time (UTC)")
    (['user', 'id'], ['click', 'time', 'utc'])
    """
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|日期|时间戳?", name)]


def names_an_id(name: str) -> bool:
    last = "".join(words(name)[-1:])
    return last in _ID or (last.removesuffix("id") in _ENTITY and not names_a_quantity(name))


def names_a_quantity(name: str) -> bool:
    return not _QUANTITY.isdisjoint(words(name))


def names_a_time(name: str) -> bool:
    is_time = not _TIME.isdisjoint(words(name)) or words(name)[1:][-1:] == ["on"]  # as in `shown_on`
    return is_time and not names_a_quantity(name)


def names_a_date(name: str) -> bool:
    return names_a_time(name) and words(name)[-1] in _DATE
