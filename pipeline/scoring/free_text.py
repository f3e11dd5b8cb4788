"""Parse free-text responses: normalize labels, detect refusals and match closed choices."""

import html
import re
import unicodedata
from collections.abc import Iterator, Sequence
from functools import lru_cache

# Some servers drop the opening tag, and a truncated response lacks the closing tag.
_REASONING = re.compile(r"\A.*</think(?:ing)?>|<think(?:ing)?>.*\Z", re.DOTALL)
_FINAL_ANSWER_TAGS = (
    re.compile(r"<answer>([^<]*)</answer>"),
    re.compile(r"<\|begin_of_box\|>([^<]*)<\|end_of_box\|>"),
    re.compile(r"\\boxed\{(?:\\text\w*\{)?([^{}]*)\}"),
)
_MARKUP = re.compile(
    r"<box>[^<]*</box>|<\|box_start\|>[^<]*<\|box_end\|>"  # bounding-box coordinates
    r"|<\|\w+\|>|</?(?:[abips]|em|br|strong|span|div|ref|answer|end_of_\w+)(?: [^<>]*)?/?>"
    r"|```\w*\n|\]\(http[^()\s]*\)|[*_`~|]"
)

# Regular-expression fragments: English and Chinese nouns for "image", and Chinese measure words.
_EN_IMAGE = r"(?:image|picture|photo|photograph)"
_MEASURE_WORD = "[只个条头匹辆张位名朵棵艘架台座件种把本块杯碗盘双顶群些片幅部间栋根颗]"
_ZH_IMAGE = "(?:这[张幅]?|该|此)?(?:图片|图像|照片|画面|图)"
_PREAMBLE_PATTERNS = (
    r"1[.)] ",
    r"(?:sure|certainly|okay|of course)[,.!]",
    r"(?:(?:final|single.word|one.word|image) )?(?:answer|label|caption|description|category"
    r"|class|assistant|prediction)[\"' ]*:",
    r"(?:the|an?|my) (?:[\w-]+ ){0,3}?(?:answer|label|category|class|object|subject|word)"
    rf"(?: (?:for|of|in|to describe) (?:this|the) {_EN_IMAGE})? (?:is|would be|could be)\b",
    rf"(?:this|the) {_EN_IMAGE} (?:shows|depicts|features|contains|is(?: of)?)\b",
    rf"in (?:this|the) {_EN_IMAGE},",
    r"(?:this|that|it|there)(?: is|'s| appears to be| looks like| seems to be) ",
    r"(?:i think|i see|i can see) ",
    rf"(?:an? )?{_EN_IMAGE} of ",
    r"(?:an?|the) (?!or |and )",
    r"(?:好的|当然)[,。!]",
    r"(?:答案|回答|答|标签|类别|描述)[\"' ]*:",
    rf"(?:{_ZH_IMAGE}[中里]?的?)?(?:单词|单字|最终)?(?:答案|标签|类别|主体|物体)(?:应该|可以)?[是为]",
    rf"{_ZH_IMAGE}[中里上]?(?:(?:显示|展示|描绘)(?:的是|了)?|的?是|有)",
    rf"[这那它]是(?:{_MEASURE_WORD}(?=..))?",
    rf"一{_MEASURE_WORD}",
)
_PREAMBLE = re.compile(rf"\W*(?:{'|'.join(_PREAMBLE_PATTERNS)})")
_MAX_PREAMBLES = 8  # a degenerate response may repeat a preamble indefinitely

# Punctuation that distinguishes labels: 3.5, 1/2, -5, 50%, C#, and the grade A-.
_SIGNIFICANT_PUNCTUATION = re.compile(
    r"(?<=\d)[-.,:/](?=\d)|^-(?=\d)|(?<=\d)%|(?<=\b[a-z])#|(?<=\b[abcdo])-$"
)

_CANNOT = r"(?:can ?not|can't|won't|will not|do not|don't|couldn't|could not|unable to|not able to)"
_REFUSAL = re.compile(
    r"(?:(?:i'm |i am )?(?:very |so )?sorry|i apologi[sz]e|unfortunately|as an ai)\b"
    rf".{{0,150}}\b(?:i(?:'m| am)? {_CANNOT}|no {_EN_IMAGE}|not possible|too \w+)\b"
    rf"|(?:i'm afraid )?i(?:'m| am)? {_CANNOT} (?:\w+ly )?(?:be able to )?"
    r"(?:help(?! but)|assist|answer"
    r"|identify|provide|describe|determine|tell|label|classify|recogni[sz]e|process|analy[sz]e"
    rf"|comply|fulfil|do |view|make out|know|have |see (?:an?|any|the|this)? ?{_EN_IMAGE})"
    r"|(?:unable to|cannot|can't|not possible to|impossible to) (?:be )?"
    r"(?:answer|identif|determine|tell|classif|recogni)"
    rf"|no {_EN_IMAGE} (?:is |was )?(?:provided|attached|given)"
    r"|i(?:'m| am) not (?:sure|certain) (?:what|which|how)|i (?:can ?not|can't|don't) see anything"
    r"|(?:sorry\W+)?(?:this|that|the|your) (?:content|request|image) (?:is not allowed|violates)"
    r"|too \w+(?: or \w+)? (?:for me )?to (?:identify|determine|tell|label)"
    r"|(?:很|非常|十分)?(?:抱歉|对不起|不好意思|作为一?个?(?:ai|人工智能)).{0,30}(?:无法|不能|没法|不便)"
    rf"|我(?:目前|暂时)?(?:无法|不能|没法|不知道|看不)|(?:{_ZH_IMAGE})?(?:无法|不能)"
    r"(?:识别|判断|确定|回答|提供|处理|描述|辨认)"
)
_SHORT_REFUSALS = {
    *("unanswerable", "unknown", "unclear", "unidentifiable", "unrecognizable", "n a", "sorry"),
    *("im sorry", "not sure", "im not sure", "no answer", "未知", "不知道", "不确定", "抱歉"),
}
_RETRACTED_REFUSAL = re.compile(
    r"\b(?:but|however)\b[^.]{0,40}?\b(?:shows|depicts|appears to|looks like|i (?:can )?see)\b"
    r"|(?:但|不过)[^。]{0,15}(?:显示|展示|看起来|可以看到)"
)

_HAN_CHARACTER = "[\u3400-\u9fff]"
_NEGATION = re.compile(
    r"\b(?:not|no|non|nor|neither|never|without|cannot|than"
    r"|(?:is|are|was|do|does|did|ca|could|would|wo)nt)\b|[不没非无未]"
)
_NEGATING_PREFIXES = ("un", "non", "in", "im", "il", "ir", "dis", "ab", "a", "anti")
_NUMBER_OR_GRADE = re.compile(r"\d+|\b[a-z]\b[+#-]*$|[零一二两三四五六七八九十百千]{2,}")


def normalize_text(text: str) -> str:
    """Remove case, reasoning, markup, preambles and punctuation, so that equal labels match.

    Returns:
        One trimmed line, or "" if `text` has no content.
    """
    return _strip_punctuation(_extract_content(text))


def is_refusal(text: str) -> bool:
    """Return whether `text` starts with a refusal and gives no answer after it."""
    content = _extract_content(text)
    opening = content.lstrip("\"“' ")
    return _strip_punctuation(content) in _SHORT_REFUSALS or (
        bool(_REFUSAL.match(opening)) and not _RETRACTED_REFUSAL.search(opening)
    )


def match_choice(text: str, choices: Sequence[str]) -> str | None:
    """Return the element of `choices` that `text` selects, or None if it selects none or several.

    An exact match takes precedence over a normalized match, and that over a mention. Negated
    mentions are ignored.
    """
    if text.strip() in choices:
        return text.strip()
    normalized_text, patterns = normalize_text(text), _compile_choices(tuple(choices))
    matches = {choice for choice, key, _ in patterns if key == normalized_text} or set(
        _find_affirmed_choices(normalized_text, patterns)
    )
    return matches.pop() if len(matches) == 1 else None


def has_lexical_conflict(first: str, second: str) -> bool:
    """Return whether two normalized texts differ in a number, a letter grade or a negation.

    Sentence embeddings are nearly insensitive to these differences.
    """
    words = {*first.split()} ^ {*second.split()}
    return (
        _NUMBER_OR_GRADE.findall(first) != _NUMBER_OR_GRADE.findall(second)
        or bool(_NEGATION.search(first)) != bool(_NEGATION.search(second))
        or any(prefix + word in words for word in words for prefix in _NEGATING_PREFIXES)
        or any(word.removesuffix("ful") + "less" in words for word in words)
    )


def _find_affirmed_choices(
    text: str, patterns: list[tuple[str, str, re.Pattern[str]]]
) -> Iterator[str]:
    """Yield the choice of each mention in `text` that is not negated."""
    mentions = []
    for choice, _, pattern in patterns:
        mentions += [(*mention.span(), choice) for mention in pattern.finditer(text)]
        # Mask each mention, so that "hot dog" does not also match "dog".
        text = pattern.sub(lambda mention: "|" * len(mention[0]), text)
    previous_end, is_negated = 0, False
    for start, end, choice in sorted(mentions):
        preceding, previous_end = text[previous_end:start], end
        is_negated = bool(_NEGATION.search(preceding)) or (is_negated and "or" in preceding.split())
        if not is_negated:
            yield choice


@lru_cache(maxsize=16)
def _compile_choices(choices: tuple[str, ...]) -> list[tuple[str, str, re.Pattern[str]]]:
    """Return each choice with its normalized form and its mention pattern, longest first."""
    keys = {choice: key for choice in choices if (key := normalize_text(choice))}
    longest_first = sorted(keys.items(), key=lambda item: -len(item[1]))
    return [(choice, key, _compile_mention_pattern(key)) for choice, key in longest_first]


def _compile_mention_pattern(key: str) -> re.Pattern[str]:
    if re.search(_HAN_CHARACTER, key):
        # Chinese has no spaces, and 熊猫 must not match 猫: only function words may be adjacent.
        return re.compile(
            rf"(?:(?<!{_HAN_CHARACTER})|(?<=[是为的有了选择和或非])|(?<={_MEASURE_WORD}))"
            rf"{re.escape(key)}(?:(?!{_HAN_CHARACTER})|(?=[在的正和或还而]))"
        )
    suffix = "(?= or | and |$)" if key == "a" else "(?:e?s)?" if len(key) > 2 else ""
    return re.compile(
        rf"(?<![^\W\u3400-\u9fff]){re.escape(key)}{suffix}(?![^\W\u3400-\u9fff]|[+#])"
    )


def _extract_content(text: str) -> str:
    """Case-fold `text` and remove reasoning, markup and preambles."""
    text = unicodedata.normalize("NFKC", html.unescape(text)).casefold().replace("’", "'")
    text = _REASONING.sub("", text)
    for pattern in _FINAL_ANSWER_TAGS:
        if len(matches := pattern.findall(text)) == 1:
            text = matches[0]
    text = " ".join(_MARKUP.sub(" ", text).split())
    for _ in range(_MAX_PREAMBLES):
        preamble = _PREAMBLE.match(text)
        if not preamble or not _strip_punctuation(text[preamble.end() :]):
            break
        text = text[preamble.end() :].strip()
    return text


def _strip_punctuation(text: str) -> str:
    text = text.replace("'", "").strip(' ":.。“”')
    significant = {match.start() for match in _SIGNIFICANT_PUNCTUATION.finditer(text)}
    characters = (
        character if index in significant or unicodedata.category(character)[0] not in "PC" else " "
        for index, character in enumerate(text)
    )
    return " ".join("".join(characters).split())
