"""Whether something shaped like personal data is that, judged with the text on each side of it."""

import ipaddress
import re
import unicodedata
from collections.abc import Callable

Check = Callable[[str, str, str], bool]  # before, the match, after

_PART_OF_MORE_BEFORE = re.compile(
    r"(?:(?<!%\w)\d|\d\.|\b0,|[$¥￥€£]\s?|(?i:isbn)\W{0,3}|97[89]-)\Z"
)
_PART_OF_MORE_AFTER = re.compile(
    r"(?!x\d{1,5}\b)[A-Za-z]{0,3}\d|\.\d|\.s?html?"
    r"|\s?(?:[美欧港日]?元(?!先生|女士)|[%％](?![0-9A-F]{2})|[吨股]|dollars|yuan|USD|RMB)"
)
# "1." before a number may make it a fraction, or may only number it in a list.
_LIST_NUMBER = re.compile(r"(?<![\d.])[1-9]\d?\.\Z")
_LIST_STARTS = re.compile(r"(?:\A|[\r\n：；。，、]|\d{7}[ ,;/]+)[ \t\u3000]*\Z")
_CONTACT_LABEL = re.compile(
    r"(?i)\b(?:tel|phone|mobile|call|card)|[电電][话話]|手[机機]|[联聯]|卡[号號]"
)
_IDENTIFIER = re.compile(
    r"(?:[/_-]|\d[A-Za-z]{1,3}|(?:(?<![A-Za-z])(?i:id|ref|sn)|I[dD])\W{1,3})\Z"
)
_CARD_LABEL = re.compile(r"(?i)(?:card|visa|卡号?)(?:_id)?\W{0,4}\Z")
_ID_LABEL = re.compile(r"(?i)(?:\bssn|social security|身[份分][证證])\D{0,16}\Z")
_CARD = re.compile(
    r"(?:4\d{15}|(?:5[1-5]|2[2-7]|35|60|65)\d{14}|3[47]\d{13}|(?:62|60|95|4\d)\d{14,17})"
)
_RESIDENT_ID = re.compile(
    r"[1-9]\d{5}(?:19|20)\d\d(?:0[1-9]|1[0-2])(?:0[1-9]|[12]\d|3[01])\d{3}[\dX]"
)
_VERSION = re.compile(
    r"(?ai)(?:\bv|version|\bver|build|release|firmware|driver|section|clause|版本号?|驱动(?:程序)?|[第§]"
    r"|firefox|chrom(?:e|ium)|safari|opera|[a-z][/_-]|==)[\s:：.是为\"]{0,3}\Z"
)
_NETWORK = re.compile(
    r"(?i)(?<![a-z])(?:ip(?:v4)?(?![a-z])|dns|server|host|addr|ping|proxy|ssh)|地址|服务器|://"
)
_FILE_TYPES = re.compile(r"\.(?:png|jpe?g|gif|svg|webp|css|js|json|py|sh|html?|txt|service)\Z")
_MAIL_ENDINGS = re.compile(r"\.(?:com|org|net|edu|gov|mil|info|biz|dev|name|[a-z]{2})\Z")
_PLACEHOLDER_MAIL = re.compile(
    r"(?i)\Agit@|@(?:self|(?:\w+\.)*(?:example|test|domain|localhost|host))\."
)


def _digits(text: str) -> str:
    """In ASCII, whatever their width."""
    return re.sub(r"[^0-9]", "", unicodedata.normalize("NFKC", text))


def _alone(before: str, found: str, after: str) -> bool:
    """Not a piece of a longer number, a price or an ISBN."""
    if item := _LIST_NUMBER.search(before):
        lead, is_pi = before[: item.start()], f"{item[0]}{found}".startswith("3.14159")
        # Floats are printed with as many digits as a card has, but seldom with a mobile's.
        listed = len(found) == 11 and _LIST_STARTS.search(lead) and not is_pi
        if listed or not found.isdigit() or _CONTACT_LABEL.search(lead):
            before = ""
    return not (_PART_OF_MORE_BEFORE.search(before[-8:]) or _PART_OF_MORE_AFTER.match(after))


def _id_number(before: str, found: str, after: str) -> bool:
    number = _digits(found) + "X" * found[-1].isalpha()
    if len(number) <= 15:  # the old Chinese form, or another country's: known only by a label
        return bool(_ID_LABEL.search(before))
    if not _RESIDENT_ID.fullmatch(number):
        return False
    # ISO 7064, MOD 11-2.
    values = [10 if char == "X" else int(char) for char in number]
    return sum(value << place for place, value in enumerate(reversed(values))) % 11 == 1


def _card(before: str, found: str, after: str) -> bool:
    number = _digits(found)
    if not _CARD.fullmatch(number) or not _alone(before, found, after):
        return False
    if _IDENTIFIER.search(before) and not _CARD_LABEL.search(before):
        return False
    # Luhn's check.
    values = (int(digit) << place % 2 for place, digit in enumerate(reversed(number)))
    return sum(value - 9 * (value > 9) for value in values) % 10 == 0


def _phone(before: str, found: str, after: str) -> bool:
    amount = re.fullmatch(r"\+\d+\.\d+|\+\d{1,9}|\+\d{1,3}(?: 000| \d00)+|\d+0{7}", found)
    return 9 <= len(_digits(found)) <= 15 and not amount and _alone(before, found, after)


def _labelled_phone(before: str, found: str, after: str) -> bool:
    other = re.fullmatch(r"(?:19|20)\d\d[ -](?:19|20)\d\d|[1-9]\d{0,2}0{5,}|\d{16,}", found)
    return len(_digits(found)) >= 7 and not other and _alone(before, found, after)


def _ip(before: str, found: str, after: str) -> bool:
    try:
        address = ipaddress.ip_address(found)
    except ValueError:
        return False
    if not address.is_global or address.is_multicast:
        return False
    if address.version == 6:
        return True
    if re.search(r"\d\.?\Z", before) or re.match(r"\.?\d|[a-z]", after) or _VERSION.search(before):
        return False
    # Versions and section numbers start small.
    return (address.packed[0] > 20 and address.packed[3] > 0) or bool(_NETWORK.search(before))


def _email(before: str, found: str, after: str) -> bool:
    return not _FILE_TYPES.search(found)  # logo@2x.png


def _real_email(before: str, found: str, after: str) -> bool:
    """In code, @ also multiplies matrices and joins a user to a host."""
    used_as_code = re.match(r"[(\[]|:[\w~/]", after)
    plausible = _MAIL_ENDINGS.search(found) and not _PLACEHOLDER_MAIL.search(found)
    return bool(plausible) and not used_as_code and _email(before, found, after)


def _looks_random(secret: str) -> bool:
    """Names and placeholders are words, with a number at most at the end of one."""
    return bool(re.search(r"\d[A-Za-z]", secret)) and len(set(secret)) > 6


def _token(before: str, found: str, after: str) -> bool:
    return len(set(found[4:])) > 8 and bool(re.search(r"\d|[a-z][A-Z]|[A-Z]{16}", found))


def _credential(before: str, found: str, after: str) -> bool:
    password = bool(re.search(r"(?i)pass|密[码碼]", before[-24:]))
    # Neither a quoted string nor what follows a Chinese label is the name of a variable.
    if re.search(r"""(?:["'“]|密[码碼].{1,3})\Z""", before):
        mixed = re.search(r"\d", found) and re.search(r"[A-Za-z]", found)
        return bool(mixed) if password else _looks_random(found)
    expression = re.match(r"[(\[]", after) or re.match(r"[a-z_]+\d*[._][a-z_]", found)
    return (password or len(found) >= 16) and _looks_random(found) and not expression


CHECKS: dict[str, Check] = {
    "private_key": lambda before, found, after: True,
    "token": _token,
    "credential": _credential,
    "url_password": lambda before, found, after: (
        not re.fullmatch(r"(?i)(?:%s|pass(?:word)?)@", found)
    ),
    "email": _email,
    "real_email": _real_email,
    "id_number": _id_number,
    "card": _card,
    "phone": _phone,
    "labelled_phone": _labelled_phone,
    "ip": _ip,
}
