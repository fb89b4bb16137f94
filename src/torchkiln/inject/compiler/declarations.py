"""Split preprocessed C++ into declarations, and tell which names each declares.

This is no parser. It knows the common forms, and takes any other to have an effect, so that it stays.
"""

from __future__ import annotations

import functools
import re
from typing import NamedTuple

_NOT_CODE = re.compile(
    r"""["'#](?:(?<=\#)[^\n]*"""
    r"""|(?<=R")([^\s()\\"]{0,16})\((?s:.*?)\)\1\""""
    r"""|(?<=")[^"\\\n]*(?:\\.[^"\\\n]*)*\""""
    r"""|(?<=')(?:\\.[^'\n]*|[^'\\\n])')"""
)
_PUNCTUATION = re.compile(r"[{};]")
_OPENS_SCOPE = re.compile(r'(?:__extension__\s+)?(?:extern\s*"\s*"|(inline\s+)?namespace\b([^{=]*))\s*\{$')
_GOES_ON = re.compile(r"\s*(?:[,;{>.(=&|?+*-]|catch\b)")
_ATTRIBUTE = re.compile(
    r"\[\[.*?\]\]|__extension__"
    r"|(?:__attribute__|__attribute|alignas|__asm__|__asm|noexcept|throw) ?(?:@|\$\w*\$)"
)
_TYPE_OF = re.compile(r"(?:__)?(?:decltype|typeof)(?:__)? ?(?:@|\$\w*\$)")
_POINTER = re.compile(r"\( ?\* ?(\w+) ?\)")
_PARENTHESES = re.compile(r"\([^()]*\)")
_ANGLES = re.compile(r"<[^<>;]*>")
_TEMPLATE = re.compile(r"(?:template ?[~`] ?)*")
_CLASS = re.compile(
    r"(?:extern )?(?:struct|class|union) (?:[\w ~`]*:: ?)*(\w+) ?([~`])? ?"
    r"(?:final ?)?(?::(?!:)[^{;]*)?(\{\} ?)?;$"
)
_ALIAS = re.compile(r"(?:using|namespace|concept) (\w+) ?=[^;]*;$|using (?!namespace\b)[\w :]*:: ?(\w+) ?;$")
# `struct Tag* find();` may be what declares `Tag`.
_TAG = re.compile(r"\b(?:struct|class|union) (\w+) ?[*&]")
_LAST_NAME = re.compile(r"[\w :~`*&]*\b(\w+) ?[~`]? ?$")
_DECLARATOR = re.compile(r"\$(\w+)\$|\b(\w+) ?(?=[,;\[@]|\{\})")
_INLINE = re.compile(r"\b(?:inline|__inline|__inline__|constexpr|consteval)\b")
_INLINE_DATA_MEMBER = re.compile(
    r"\b(?:static(?:\s+const)?\s+inline|inline(?:\s+const)?\s+static)\b(?!\s+constexpr)"
    r"(?:<[^;{}<>(]*\([^;{}<>]*>|decltype\s*\([^;{}()]*\)|[^(;={])*[;={]"
)
# The first parentheses that are no attribute's hold nothing, or a type and a name.
_HAS_PARAMETERS = re.compile(
    r"^[^(]*(?:\(\(.*\)\) [^(]*)?\( ?(?:\)|void ?\)|(?!new )[\w:]+(?:<.*>)?(?: |[*&] | [*&])[a-zA-Z_])"
)
_PLAIN_CONSTANT = re.compile(r"(?:static )?const (?:char|bool|double|float|u?int\w*)\b[ *]*\w+ ?=[^@$,+]*;$")
_FIRST_ARGUMENT = re.compile(r"template ?<([^<>]*)> ?(?:struct|class) [^<{]*< ?(?:\w*::)*(\w+) ?[<,>]")
# These are structs of C, so only a call in the initializer could have an effect.
_PYTHONS_TABLE = re.compile(r"static Py(?:MethodDef|Type_Slot|Type_Spec) \w+ ?(?:\[\])? ?= ?\{\} ?;$")
_CALLS = re.compile(r"\b(?!sizeof)\w+\s*[({]|\b(?!\w+_cast|\d)\w+\s*<|\+\+|--|\bnew\b")
_MEMBER = re.compile(r"[^@=]*?\b(\w+) ?[~`]? ?:: ?(?:\w+ ?[~`]? ?@|operator\b)")
_OWNER = re.compile(r"[^@=]*?(\w+) ?~(?: ?:: ?\w+)+ ?[@=\[{;]")
_FRIEND_WITH_A_BODY = re.compile(r"\bfriend\b[^;{}]*\{")
# SFINAE can tell whether such a friend has been defined yet. Torch's operators take their class by an alias.
_SHOWS_ITS_BODY = re.compile(r"(?![^{]*(?:operator|->))[^(]*\b(?:auto|constexpr)\b")
_MUST_STAY_IN_CLASS = re.compile(
    r"\b(?:virtual|override|final(?! ?[:{])|friend|operator|enum)\b|[<>$]|\} ?[^;]"
)
_SPECIFIERS = re.compile(
    r"\b(?:const|volatile|mutable|static|inline|constexpr|explicit|typename|struct|class)\b"
)
_MEMBER_FUNCTION = re.compile(r" *(?:::)?\w(?:[\w ~`*&]|::)*?[ ~`*&](?<!:: )(\w+) ?@(?! ?[@\[])[^,]*$")
_KEYWORDS = {"void", "bool", "char", "short", "int", "long", "float", "double", "signed", "unsigned", "const"}


class Span(NamedTuple):
    start: int
    end: int
    outline: str  # on one line, with `{}` for each body
    body: int  # where its last body opens, or 0


class Declared(NamedTuple):
    names: tuple[str, ...] = ()  # none: lookup may find it where no name is spelled, as with an operator
    kind: str = ""  # "class" (its definition), "forward" (its name alone), "member", "alias" or "namespace"
    needs: str = ""  # it is of no use without this class: a member's own, or B in `struct S<a::B>`
    has_effect: bool = False  # it may leave code, data or an initializer, although nothing uses it
    spreads: tuple[str, ...] = ()  # templates with a variable, which is initialized once any code names them


_HAS_EFFECT = Declared(has_effect=True)


def code_only(text: str) -> str:
    """Put spaces for directives and for the insides of literals, so that every offset holds."""

    def blank(match: re.Match[str]) -> str:
        found = match[0]
        return " " * len(found) if found[0] == "#" else f'"{" " * (len(found) - 2)}"'

    return _NOT_CODE.sub(blank, text)


def split(code: str, start: int = 0, stop: int | None = None) -> list[Span] | None:
    """Locate each declaration, and each namespace's opening and end. None if `code` ends inside one."""
    found = []
    stop = len(code) if stop is None else stop
    outlined, depth, body, outline = start, 0, 0, ""
    for match in _PUNCTUATION.finditer(code, start, stop):
        mark = match[0]
        if depth:
            if mark != ";":
                depth += 1 if mark == "{" else -1
            if depth:
                continue
            outlined = end = match.end()
            outline += "}"
            if _GOES_ON.match(code, end) or not is_function(outline):
                continue
        else:
            if mark == "}" and outline:  # the last declaration's end was not recognized
                found.append(Span(start, outlined, outline, body))
                start, body, outline = outlined, 0, ""
            end = match.end()
            outline = " ".join((outline + code[outlined:end]).split())
            outlined = end
            if mark == "{" and not _OPENS_SCOPE.match(outline):
                depth, body = 1, end - 1
                continue
        found.append(Span(start, end, outline, body))
        start, body, outline = end, 0, ""
    return None if code[start:stop].strip() else found


def namespaces_opened(outline: str) -> tuple[str, ...] | None:
    """Name the namespaces that this opens, but for inline and unnamed ones. None for a declaration."""
    opening = _OPENS_SCOPE.match(outline) if outline[-1] == "{" else None
    if not opening:
        return None
    name = "" if opening[1] else _without_groups(opening[2] or "")
    return tuple(re.findall(r"\w+", re.sub(r"\binline \w+", "", name)))


def is_function(outline: str) -> bool:
    """Tell whether what ends in `}` is a function. A type or a variable goes on to its `;`."""
    if "(" not in outline or outline.count("(") != outline.count(")"):
        return False
    short = _without_groups(outline)
    return "@" in short or "$" in short or "operator" in short


@functools.lru_cache(maxsize=None)
def _without_groups(outline: str) -> str:
    """Write `@` for parentheses, `$f$` for `(*f)`, `~` for `<T>` and a backtick for `<>`. Attributes go."""
    text = _POINTER.sub(r"$\1$", outline)
    count = text.count("(")
    while count:
        text, count = _PARENTHESES.subn("@", text)
    text = _ATTRIBUTE.sub(" ", text)
    if "type" in text:
        text = _TYPE_OF.sub(" type ", text)
    text, count = text.replace("->", " ").replace("~", " ").replace("<>", "`"), text.count("<")
    while count:
        text, count = _ANGLES.subn("~", text)
    return " ".join(text.split())


def declared(outline: str, code: str) -> Declared:
    """Tell what one declaration declares. `code` is its whole text, with the bodies."""
    found = _classified(outline, code)
    return found._replace(names=(*found.names, *_TAG.findall(outline))) if found.names else found


def _classified(outline: str, code: str) -> Declared:
    short = re.sub(r'^extern (?:template |" " ?)', "extern ", _without_groups(outline))
    rest = _TEMPLATE.sub("", short, 1)
    is_template = bool(re.search(r"template ?~", short[: len(short) - len(rest)]))
    is_type = re.match(r"typedef |using \w+ ?=", rest)
    # A variable of the type just defined, two declarations taken for one, or an explicit instantiation.
    if (not is_type and re.search(r"\} ?[\w\[]", rest)) or re.match(r"template \w", short):
        return _HAS_EFFECT
    if re.match(r"(?:typedef )?enum\b", short):
        enumerators = () if re.match(r"enum (?:class|struct)\b", short) else re.findall(r"[{,]\s*(\w+)", code)
        names = {*enumerators, *re.findall(r"\w+", re.sub(r":[^{]*", "", short))}
        return Declared(tuple(names - {"typedef", "enum", "class", "struct"}))
    if re.match(r"static_assert|using namespace |;$", short):
        return Declared()
    found = _CLASS.match(rest)
    if found:
        if _INLINE_DATA_MEMBER.search(code):
            return Declared((found[1],), spreads=(found[1],)) if is_template else _HAS_EFFECT
        # A friend that is defined here may be declared elsewhere, and called without this class.
        friends = _FRIEND_WITH_A_BODY.findall(code) if "friend" in code else ()
        if is_template and any(_SHOWS_ITS_BODY.match(one) and found[1] not in one for one in friends):
            return Declared(spreads=(found[1],))  # naming an instance defines that function
        return _class(found, outline) if all(found[1] in friend for friend in friends) else Declared()
    kind = "alias" if is_type else "namespace" if rest.startswith("namespace ") else ""
    is_table = _PYTHONS_TABLE.match(rest) and not _CALLS.search(code.partition("=")[2])
    has_effect = not (is_template or kind or is_table or _is_idle(rest, outline))
    if is_template and not kind and _is_variable(rest, outline):
        owner = _OWNER.match(rest)
        return Declared(spreads=(owner[1],) if owner else _names(rest))
    member = _MEMBER.match(rest) if "::" in rest and rest.endswith(("}", "= default;")) else None
    is_unnamed = re.search(r"[<>]|\boperator\b", short)
    known = () if is_unnamed else _names(rest)
    return Declared(known, "member" if member else kind, member[1] if member else "", has_effect)


def class_head(outline: str) -> str:
    """Return what stands before the body of the class that this defines, or "" for anything else."""
    rest = _TEMPLATE.sub("", _without_groups(outline), 1)
    found = _CLASS.match(rest)
    return rest[: found.start(3)] if found and found[3] else ""


def member_name(outline: str, code: str) -> str:
    """Name a member function, alias or inner class. Anything else, and so all data, gets ""."""
    rest = _TEMPLATE.sub("", _without_groups(outline), 1)
    if _MUST_STAY_IN_CLASS.search(rest):
        return ""
    if re.match(r"using \w+ ?=[^;]*;$", rest):
        return rest[6:].partition("=")[0].strip()
    inner = _CLASS.match(rest)
    if inner:
        return "" if "friend" in code else inner[1]
    function = None if rest.startswith("typedef ") else _MEMBER_FUNCTION.match(_SPECIFIERS.sub("", rest))
    return function[1] if function and function[1] not in _KEYWORDS else ""


def _class(found: re.Match[str], outline: str) -> Declared:
    name, arguments, body = found.groups()
    if not arguments:
        return Declared((name,), "class" if body else "forward")
    first = _FIRST_ARGUMENT.match(outline)
    is_deduced = first and first[2] not in re.findall(r"\w+", first[1]) and not re.search(r"> ?::", outline)
    return Declared((name,), needs=first[2] if first and is_deduced else "")


def _is_variable(rest: str, outline: str) -> bool:
    """Tell whether a template declares a variable. A member function can only be defined out here."""
    if rest.endswith(("}", "= default;", "= delete;")) or re.search(
        r"\b(?:operator|constexpr|concept)\b", rest
    ):
        return False
    is_member = re.match(r"[^@]*[~`] ?:: ?\w+ ?@ ?;$", rest)
    return bool(is_member) or not _is_idle(rest, outline)


def _is_idle(rest: str, outline: str) -> bool:
    """Tell whether a function or variable that is no template leaves nothing in the object unless used."""
    rest = re.sub(r"\boperator(?: ?@| ?[^\w@ ]+)", "operator", rest)
    head = re.split(r"[@=\[{;]", rest, maxsplit=1)[0]
    if rest.startswith("using ") or re.search(r"\bconstexpr\b", head):
        return True
    if rest.startswith("extern ") and not re.search(r"[={]", rest):
        return True
    if rest[len(head) :][:1] != "@":
        return bool(_PLAIN_CONSTANT.match(rest))
    if rest.endswith(("}", "= delete;")):
        return rest[-1] == ";" or bool(_INLINE.search(head))
    # `static T x(1);` is a variable. Without one of these words, a header could not define one.
    may_be_a_variable = re.search(r"\b(?:static|inline|const\b[^*&]*$)", head)
    return not may_be_a_variable or bool(_HAS_PARAMETERS.search(re.sub(r"decltype\([^()]*\)", "T", outline)))


def _names(rest: str) -> tuple[str, ...]:
    """Return the declared names. `rest` is an outline without its groups and its `template <...>`."""
    if rest.startswith(("typedef ", "extern ")) and "=" not in rest and rest[-1] == ";":
        names = {pointer or plain for pointer, plain in _DECLARATOR.findall(rest)} - {"struct", "union"}
        return tuple(names) if names.isdisjoint(_KEYWORDS) else ()
    alias = _ALIAS.match(rest)
    if alias:
        return (alias[1] or alias[2],)
    name = _LAST_NAME.match(re.split(r"[@=\[{;]", rest, maxsplit=1)[0])
    if not name or name[1] in _KEYWORDS or re.match(r"(?:using|struct|class|union|enum)\b", rest):
        return ()
    # `f(), g();` has two names.
    return () if "," in rest and rest[-1] == ";" else (name[1],)
