"""Validate candidates for phone numbers, messenger accounts, identity numbers and bank cards."""

import re
from typing import Literal

from smokyquartz.data.cleaning.pii_context import (
    HAN,
    SENTENCE_END,
    Candidate,
    Range,
    digits_of,
    has_other_label,
    has_unit,
    is_data,
    is_operand,
    is_whole_number,
    label_of,
    last_word,
    reads_as_amount,
)

# A word about getting in touch, anywhere near a number.
_CONTACT = re.compile(
    r"(?<![a-z])(?:tel|ph|mob|cell|fax|call|dial|ring|rang|text|sms|reach|contact|whatsapp)"
    r"(?:s|ed|ing)?(?![a-z])|(?<!\bi)phone|mobile|(?:hot|help|land) ?line"
    r"|\b(?:my|his|her|our|new) number"
    r"|[电電] ?[话話]|手 ?[机機]|座[机機]|固[话話]|[传傳] ?真|[热熱专專][线線]|[总總][机機]"
    r"|[联聯][系繫络絡]|[致来來回][电電]|[拨撥]|[请請就可]打|打[给給]"
    r"|咨询|客服|[的新][号號]|[号號][码碼]|微信"
)
# Labels that name the number after them as a phone number.
_PHONE_WORDS = frozenset({"tel", "ph", "mob", "cell", "fax", "telefax", "whatsapp", "dial"})
_PHONE_PHRASE = re.compile(
    r"(?:\b(?<!the )(?:call|ring|text|reach)(?: us| me)?(?: at| on)?|(?<!\bi)phone|mobile"
    r"|\b(?:office|home)|\b(?:my|his|her|our) number|(?:hot|help|land) ?line)\Z"
)
_CHINESE_PHONE_LABEL = re.compile(
    r"(?:(?:[电電] ?[话話]|手 ?[机機]|[座总總][机機]|固[话話]|[传傳] ?真|[热熱专專][线線]"
    r"|[致来來][电電]|[联聯][系繫络絡](?:方式)?|[拨撥]打?)(?:[号號][码碼]?)?"
    r"|(?:\A|[\W的人新])[号號][码碼])\Z"
)
# These also name a product or a thing that is counted, so they need a colon or a full number.
_AMBIGUOUS_LABELS = ("手机", "手機", "专线", "mobile", "cell", "text", "reach", "office", "home")
# Most of those words have other senses. Seven or eight bare digits need one that has not, or a
# person to call, and must follow a word that can lead to a number.
_SURE_CONTACT = re.compile(
    r"(?i:phone|\btel\b|fax|dial|contact|(?:hot|help)line)|[一-鿿]"
    r"|(?i:call|ring|text|reach) (?:me|us|him|her|them|[A-Z])"
)
_LEADS_TO_NUMBER = re.compile(
    r"(?:[^\w ]|[是为為成打拨撥电電话話机機线線询詢服处處室科部台办生士姐师師理心局所院司店]|成了"
    r"|\b(?:at|on|to|or|and|via|is|as|number|[A-Z]\w+)) *\Z"
)

_MAX_DIGITS = 24  # after a label, where two numbers may have run together
_GROUP = re.compile(r"(\D*)(\d+)")
_NEXT_NUMBER = re.compile(
    r"(?:\([^\d()\n]{1,8}\))?(?: ?[/、,;或和及与與跟] ?| {1,3}| or | and |或者|或是|以及)"
    r"(\d{3,4}[ -]\d{3,4}[ -]\d{3,4}|0\d{2,3}-\d{6,8}|\d{6,12}|\d{3,4}[ -]\d{4})(?![\d-])"
)
_NEXT_ENDING = re.compile(r" ?/ ?(\d{2,5})(?![\w/:-])", re.ASCII)  # 555-0142/0143
_NEXT_ACCOUNT = re.compile(r"(?: ?[/、,或和及与與] ?| {1,3}| or )([1-9]\d{5,10})(?![\d-]|\.\d)")
# Digits with the country code, where a country's numbers all have one length.
_FULL_LENGTHS = {"1": 11, "7": 11, "33": 11, "34": 11, "44": 12, "61": 11, "65": 10, "91": 12}

_MOBILE = re.compile(r"(?:(?:00)?86)?1(?:[38]\d|4[5-9]|[59][0-35-9]|6[2567]|7[0-8])\d{8}")
_DATE_OR_RANGE = re.compile(
    r"(?:1[89]|20)\d\d(?:[ -]+(?:1[89]|20)\d\d|[.-][01]?\d[.-][0-3]?\d(?:[ -].*)?)"
    r"|[0-3]?\d[.-][0-3]?\d[.-](?:19|20)\d\d(?: .*)?|[1-9]\d*0 ?- ?[1-9]\d*00"
    r"|0\d[03]0 ?- ?[012]\d[03]0|\d{1,3}(?:\.\d{1,3}){3}"
)
_AMOUNT = re.compile(
    r"\+?[1-9]\d{0,3}0{5,}|\+?\d{1,3}(?: \d{3})* \d00|(?:.* )?[+-]?\d+\.\d+(?: .*)?"
    r"|(?:19|20)\d\d[01]\d[0-3]\d"
)
_PLAN = re.compile(r"(?!(?:[1-9]\d{3} ?){3})(?:[+0]|.*\(|(?:\d\D*){10}|[2-9]\d{2,3}[ -]?\d{4}\Z)")
_MORE_GROUPS = re.compile(r"(?:[ -]\d{2,4}\b(?![:.]\d))+", re.ASCII)
_AFTER_NOUN = re.compile(r"(?i)\b(?!(?:on|to|with|using|use|paid|pay|charge)\b)[a-z]+ \Z")
_ELEVEN_DIGITS = re.compile(r"(?<![\d+])[1-9]\d{10}(?!\d)")
_CODE_BEFORE = re.compile(r"(?:\b(?!1-)\d{1,6}|[A-Z]{2})-\Z")
_CODE_AFTER = re.compile(r"(?:-\d{1,6}){2}|-[A-Z]{1,3}\b| ?[cm]m\b")
_ROW_BEFORE = re.compile(r"(?<![\w.:-])\d{1,4} \d{1,4} \Z")
_ROW_AFTER = re.compile(r" \d{1,4} \d{1,4}\b")
# Round amounts, or the numbers of a lottery.
_SMALL_NUMBERS = re.compile(r"[1-9]\d*0 \d+ \d+0|[1-9]\d+ \d+0 \d+0|[0-4]\d(?: [0-4]\d)+")

_ACCOUNT_LABEL = re.compile(r"(?:[号號码碼群]|id|(?:加|关注|搜索?|联系|[我他她]的?|本人).{1,5})\Z")
_DOMAIN_OR_VERSION = re.compile(r"\.(?:com|cn|net|org|exe|apk|dll|js)\b|\d\.\d|\Awww\.")
_SHORT_LABEL = re.compile(r"(?<![a-z])(?<!q )(?:[vw]x|q)\Z")

_ID_LABEL = re.compile(r"(?i)(?:\bssn|social security|身[份分][证證]|\bid (?:card|n))\D{0,20}\Z")
_RESIDENT_ID = re.compile(
    r"[1-9]\d{5}(?:19|20)\d\d(?:0[1-9]|1[0-2])(?:0[1-9]|[12]\d|3[01])\d{3}[\dX]"
)
_CARD = re.compile(
    r"(?:4\d{15}|(?:5[1-5]|2[2-7]|35|60|65)\d{14}|3[47]\d{13}|(?:62|60|95|4\d)\d{14,17})"
)
_CARD_WORD = re.compile(r"(?i)card|visa|amex|account|卡|[账帐賬帳][号號户戶]|[银銀]行")
_CARD_LABEL = re.compile(r"(?:card(?:_id)?|卡[号號]?)\Z")
_IDENTIFIER = re.compile(r"(?:[/_-]|\d[A-Za-z]{1,3})\Z")


def find_phones(candidate: Candidate) -> list[Range]:
    """Confirm a number that has the shape of a phone number, and find those listed after it."""
    number = _first_number(candidate.folded())
    if not _is_phone(number):
        return []
    if more := _MORE_GROUPS.match(number.after):  # the shape was that of a shorter number
        run = number._replace(text=number.text + more[0], after=number.after[more.end() :])
        number = max(number, _first_number(run), key=lambda choice: len(choice.text))
    return _with_following(number)


def find_labelled_phones(candidate: Candidate) -> list[Range]:
    """Confirm a number of any shape by its label, and find those listed after it."""
    number = _first_number(candidate.folded())
    return _with_following(number) if _is_labelled_phone(number) else []


def find_accounts(candidate: Candidate) -> list[Range]:
    """Confirm a WeChat, QQ or other messenger id, which may also be a version or a plain word."""
    account = candidate.folded()
    before, text, after = account[:3]
    label, has_colon = label_of(before), bool(re.search(r"[:|=]", before[-4:]))
    if re.match(r"\.\w|://|[(@]\w", after, re.ASCII) and not re.match(r"\.(?i:qq|tel)", after):
        return []
    # `vx` and `q` are variables too.
    named = bool(_ACCOUNT_LABEL.search(label))
    if _SHORT_LABEL.search(label) and not named:
        chinese = HAN.search(before + after)
        if is_data(account) or not chinese or "=" in before[-2:] or text.isalpha():
            return []
    if text.isdigit():
        counted = has_unit(account) and not has_colon
        if counted or text.endswith("0000") or (text[:2] == "20" and _AMOUNT.fullmatch(text)):
            return []
        ranges, rest = [(0, len(text))], text + after
        while following := _NEXT_ACCOUNT.match(rest, ranges[-1][1]):
            ranges.append(following.span(1))
        return ranges
    return [(0, len(text))] if _is_handle(account, named, has_colon) else []


def is_id_number(candidate: Candidate) -> bool:
    """Confirm a Chinese resident ID by its checksum, and any other identity number by its label."""
    number = candidate.folded()
    digits = digits_of(number.text) + "X" * number.text[-1].isalpha()
    if _ID_LABEL.search(number.before) or _ID_LABEL.search(number.header):
        return len(digits) <= 18
    if not _RESIDENT_ID.fullmatch(digits) or number.place == "formula":
        return False
    # The checksum of ISO 7064, MOD 11-2.
    values = [10 if char == "X" else int(char) for char in digits]
    return sum(value << place for place, value in enumerate(reversed(values))) % 11 == 1


def is_card(candidate: Candidate) -> bool:
    """Confirm a bank card by its prefix and Luhn checksum, which one id in ten passes too."""
    if not 15 <= len(candidate.text) <= 23:
        return False
    number = candidate.folded()
    if not _CARD.fullmatch(digits := digits_of(number.text)):
        return False
    mentioned = bool(_CARD_WORD.search(number.before[-32:] + number.header))
    if not is_whole_number(number, mentioned) or has_unit(number):
        return False
    if _CARD_LABEL.search(label_of(number.before)):  # some Chinese debit cards have no checksum
        return True
    if not mentioned and (
        _IDENTIFIER.search(number.before)
        or is_operand(number)
        or has_other_label(number)
        or (number.text.isdigit() and (is_data(number) or reads_as_amount(number)))
        or (number.text.isdigit() and _AFTER_NOUN.search(number.before[-16:]))
    ):
        return False
    values = (int(digit) << place % 2 for place, digit in enumerate(reversed(digits)))
    return sum(value - 9 * (value > 9) for value in values) % 10 == 0


def _is_handle(account: Candidate, named: bool, has_colon: bool) -> bool:
    """Return whether letters after a messenger's name are an id, not a word or a product."""
    before, text, after = account[:3]
    if re.search(r"[A-Za-z]\Z", before) and not before.lower().endswith(("id", "加v", "x")):
        return False
    if re.match(r" ?(?:版|端|客户端|系统|平台|接口)", after) or _DOMAIN_OR_VERSION.search(text):
        return False
    if account.place == "code" and not (before.endswith(("'", '"')) or HAN.search(before[-6:])):
        return False
    if re.search(r"\d", text):
        return named or has_colon or not text[0].isupper()
    if HAN.search(before[-8:]):
        return named or (has_colon and not text.istitle())
    if re.search(r"(?i)\b(?:my|his|her|our) \w+ id is \Z", before) or "_" in text:
        return True
    return has_colon and not re.match(r" [a-z]|'s", after) and (named or not text.istitle())


def _first_number(run: Candidate) -> Candidate:
    """Cut a run of digit groups at the first space that follows a complete phone number."""
    if " " not in run.text:
        return run
    digits, last, international = "", "", run.text.lstrip("(").startswith(("+", "00"))
    for group in _GROUP.finditer(run.text):
        if group[1].isspace() and len(digits) >= 7:
            if international:
                code = digits.lstrip("0")
                full = _FULL_LENGTHS.get(code[:1]) or _FULL_LENGTHS.get(code[:2], 13)
                complete = len(code) - ("(0)" in run.text) >= full
            else:
                local = len(digits) == 8 and len(last) == 4 and digits[0] > "1"
                complete = len(digits) >= 10 or len(group[2]) >= 7 or local
            is_time = group.end() == len(run.text) and re.match(r":\d|[ap]m|小时|点", run.after)
            if complete or len(last) >= 7 or is_time:
                end = group.start()
                return run._replace(text=run.text[:end], after=run.text[end:] + run.after)
        digits, last = digits[-_MAX_DIGITS:] + group[2], group[2]
    return run


def _contact_evidence(number: Candidate) -> Literal["label", "mention", "none"]:
    """Return whether a number has a phone label, or its sentence at least speaks of contact."""
    if number.place == "table":  # the end of the row above labels nothing
        number = number._replace(before=number.before.rpartition("\n")[2])
    for before in filter(None, (number.header, number.before)):
        label = label_of(before)
        if word := last_word(label):
            labelled = word in _PHONE_WORDS or _PHONE_PHRASE.search(label, max(len(label) - 12, 0))
        else:
            labelled = _CHINESE_PHONE_LABEL.search(label[-6:])
        if labelled and label.endswith(_AMBIGUOUS_LABELS):
            is_field = (":" in before[-4:] and word != "text") or "number" in before[-12:].lower()
            is_full = len(number.text) >= 10 and _PLAN.match(number.text) and not has_unit(number)
            return "label" if is_field or is_full else "mention" if word else "none"
        if labelled:
            return "label"
        if number.header and has_other_label(number._replace(before=number.header)):
            break  # a column of amounts, whatever its rows are called
    if number.header:
        return "none"
    before = number.before.lower()
    if before.rstrip().endswith(":"):  # which introduces the next line
        before = before.rstrip()
    return "mention" if _CONTACT.search(SENTENCE_END.split(before)[-1]) else "none"


def _is_phone(number: Candidate) -> bool:
    text, digits = number.text, digits_of(number.text)
    evidence = _contact_evidence(number)
    if not 9 <= len(digits) <= 16 or not is_whole_number(number, evidence != "none"):
        return False
    if evidence == "label":
        return True
    if digits.startswith("000"):  # no trunk or international prefix
        return False
    unbroken = text.lstrip("+ ").isdigit()
    if text[0] == "+" and unbroken and re.search(r"[\d)] ?\Z", number.before[-2:]):
        return False
    if _AMOUNT.fullmatch(text) and (evidence == "none" or unbroken or "." in text):
        return False
    if number.place == "formula" or _DATE_OR_RANGE.fullmatch(text):
        return False
    # Brackets, or a country code that is set apart, are written in nothing but phone numbers.
    if "(" in text or (text[0] == "+" and not unbroken):
        return len(digits) >= 10 or text[0] != "+" or evidence == "mention"
    if is_operand(number) or has_other_label(number) or has_unit(number):
        return False
    if evidence == "mention":
        return True
    if unbroken:
        if re.search(r"\d[a-f]+\Z", number.before[-6:]) or re.match(r"[a-f]+\b", number.after):
            return False  # part of a hash
        # Among other numbers of its length, one that fits the numbering plan does so by chance.
        alike = [digits, *_ELEVEN_DIGITS.findall(f"{number.before} {number.after}")]
        fits = text[0] == "+" or 2 * sum(bool(_MOBILE.fullmatch(n)) for n in alike) >= len(alike)
        return fits and not is_data(number) and not reads_as_amount(number)
    if re.fullmatch(r"[1-9]\d\d(?: \d{3})+", text):  # digits in thousands
        return False
    return not _is_in_series(number) and not (is_data(number) and "-" not in text)


def _is_in_series(number: Candidate) -> bool:
    """Return whether groups of digits are a row of small numbers, or part of a longer code."""
    if "-" in number.text:
        if all(group.endswith("00") for group in number.text.split("-")):  # dimensions
            return True
        return bool(_CODE_BEFORE.search(number.before[-12:]) or _CODE_AFTER.match(number.after))
    in_row = _ROW_BEFORE.search(number.before[-12:]) or _ROW_AFTER.match(number.after)
    return bool(in_row or _SMALL_NUMBERS.fullmatch(number.text))


def _is_labelled_phone(number: Candidate) -> bool:
    text, digits = number.text, digits_of(number.text)
    if not 7 <= len(digits) <= _MAX_DIGITS or _DATE_OR_RANGE.fullmatch(text):
        return False
    evidence = _contact_evidence(number)
    if evidence == "none" or not is_whole_number(number, True):
        return False
    if evidence == "label":
        counted = has_unit(number) and ":" not in number.before[-3:] and text.isdigit()
        return not counted and not re.fullmatch(r"[1-9]\d{0,2}0{5,}|\d{16,}|\d+\.\d+", text)
    # A mention is weak evidence, so the number must also fit a numbering plan.
    if not _PLAN.match(text) or _AMOUNT.fullmatch(text) or len(digits) > 13 or is_data(number):
        return False
    if has_unit(number) or is_operand(number) or _is_in_series(number):
        return False
    if text.isdigit() and text[0] != "0":
        leads = _LEADS_TO_NUMBER.search(number.before[-16:])
        if len(text) < 10 and not (leads and _SURE_CONTACT.search(number.before)):
            return False
        if text.endswith("0000") or (not leads and reads_as_amount(number)):
            return False
    if len(digits) <= 8 and re.match(r" \d{3}", number.after):  # a row of prices
        return False
    if number.before[-1:].isascii() and re.search(r"[\w/#-]\Z", number.before):
        return False
    return not has_other_label(number)


def _with_following(number: Candidate) -> list[Range]:
    """Return a phone number's range, and those of the numbers that share its label or area code."""
    ranges, rest = [(0, len(number.text))], number.text + number.after
    while found := _NEXT_NUMBER.match(rest, ranges[-1][1]) or _NEXT_ENDING.match(
        rest, ranges[-1][1]
    ):
        gap, text = rest[found.start() : found.start(1)], found[1]
        following = Candidate(gap, text, rest[found.end() : found.end() + 16])
        if _DATE_OR_RANGE.fullmatch(text) or _AMOUNT.fullmatch(text) or has_unit(following):
            break
        # Six digits are also a postcode, and the next field of a record can be any number.
        if (len(text) == 6 and "/" not in gap) or not is_whole_number(following, True):
            break
        ranges.append(found.span(1))
    return ranges
