"""CEL as Kubernetes sets it up for device selectors, on Google's C++ implementation.

That cannot hold values of our own types, so a quantity or a version is a map with one entry, in
a normal form. Equal values are then equal maps.
"""

import re
from collections.abc import Callable
from fractions import Fraction
from functools import cache, lru_cache
from typing import Any

from gpuslice.core.model import units
from gpuslice.core.model.errors import InputError
from gpuslice.kube.claims import DRIVER, Device

_Boxed = dict[str, str]

_LONGEST = 10 * 1024  # as in the API server
_LONGEST_STRING = 10**9
_STRING = re.compile(r""""(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'""")
_MISSING = re.compile(r'Key not found in map : "(.*)"')
_STATUS = re.compile(r"^[A-Z_]+: (ERROR: <input>:)?| \[[A-Z_]+\]$| \(in container ''\)")
_SEMVER = re.compile(
    r"(0|[1-9]\d{0,17})\.(0|[1-9]\d{0,17})\.(0|[1-9]\d{0,17})(?:-([\w.-]+))?(?:\+[\w.-]+)?", re.A
)
_MOST_UNKNOWN_DOMAINS = 8


def check(expression: str) -> None:
    """Raises InputError for an expression that no device could be judged by."""
    _compiled(expression)


def evaluate(expression: str, device: Device, driver: str) -> bool | str:
    """Whether the device matches, or else what went wrong."""
    attributes = _by_domain({name: _attribute(each) for name, each in device.attributes.items()})
    capacity = _by_domain({name: _quantity(str(c.value)) for name, c in device.capacity.items()})
    seen = {"driver": driver, "attributes": attributes, "capacity": capacity}
    data = {"device": seen | {"allowMultipleAllocations": device.allow_multiple_allocations}}
    for _ in range(_MOST_UNKNOWN_DOMAINS):
        try:
            result = _compiled(expression).eval(data=data)
        except RuntimeError as error:  # its loops have taken 10,000 turns
            return _plain(error)
        kind, value = result.type().name(), result.value()
        if kind != "ERROR":
            return value if kind == "BOOL" else f"it gives a {kind.lower()}, not true or false"
        if not (missing := _MISSING.search(value)):
            return _plain(value)
        if missing[1] in attributes and missing[1] in capacity:
            break
        # An unknown domain is an empty map. If it was no domain, the same key is missed again.
        attributes.setdefault(missing[1], {})
        capacity.setdefault(missing[1], {})
    return f"no such key: {missing[1] if missing else ''}"


@lru_cache(maxsize=1024)
def _compiled(expression: str) -> Any:
    if len(expression) > _LONGEST:
        raise InputError(f"it has {len(expression)} characters; the most is {_LONGEST}")
    # The library bounds loops and depth, but not strings that grow.
    code = _STRING.sub("''", expression)
    squarings = len(re.findall(r"\b(?:replace|join|format)\b", code))
    if len(expression) ** (1 + squarings) * 2 ** code.count("+") > _LONGEST_STRING:
        raise InputError("it could cost too much; use fewer of +, replace, join and format")
    try:
        return _environment().compile(expression)
    except (RuntimeError, TypeError) as error:
        raise InputError(_plain(error)) from None


def _plain(error: object) -> str:
    return _STATUS.sub("", str(error).partition("\n")[0])[:200]


def _by_domain(values: dict[str, object]) -> dict[str, dict[str, object]]:
    domains: dict[str, dict[str, object]] = {}
    for key, value in values.items():
        domain, _, name = key.rpartition("/")
        domains.setdefault(domain or DRIVER, {})[name] = value
    return domains


def _attribute(attribute: dict[str, Any]) -> object:
    ((kind, value),) = attribute.items()
    return _semver(value) if kind == "version" else value


def _quantity(text: str) -> _Boxed:
    sign = -1 if text.startswith("-") else 1
    return {"quantity": str(sign * units.parse_quantity(text.removeprefix("-")))}


def _amount(value: _Boxed | int) -> Fraction:
    if isinstance(value, dict) and "quantity" not in value:
        raise InputError("a quantity is needed here")
    return Fraction(value["quantity"] if isinstance(value, dict) else value)


def _is_integer(value: _Boxed) -> bool:
    return _amount(value).denominator == 1


def _integer(value: _Boxed) -> int:
    if not _is_integer(value):
        raise InputError(f"{float(_amount(value)):g} is not an integer")
    return int(_amount(value))


def _semver(text: str, normalize: bool = False) -> _Boxed:
    if normalize and (loose := re.fullmatch(r"v?(\d+(?:\.\d+){0,2})([-+].*)?", text, re.A)):
        numbers = [*map(int, loose[1].split(".")), 0, 0][:3]
        text = ".".join(map(str, numbers)) + (loose[2] or "")
    if not _SEMVER.fullmatch(text):
        raise InputError(f"{text[:40]!r} is not a version like 8.0.0")
    return {"semver": text.partition("+")[0]}


def _precedence(value: _Boxed) -> tuple[Any, ...]:
    if not (match := _SEMVER.fullmatch(value.get("semver", ""))):
        raise InputError("a version is needed here")
    # A release comes after its pre-releases, and among their parts numbers come before words.
    parts = [(0, int(p)) if p.isdigit() else (1, p) for p in (match[4] or "").split(".")]
    return *map(int, match.groups()[:3]), not match[4], parts


def _compare(first: _Boxed, second: _Boxed) -> int:
    key: Callable[[_Boxed], Any] = _amount if "quantity" in first else _precedence
    return int(key(first) > key(second)) - int(key(first) < key(second))


def _accepted_by(parse: Callable[..., object]) -> Callable[..., bool]:
    def accepted(*arguments: object) -> bool:
        try:
            parse(*arguments)
        except InputError:
            return False
        return True

    return accepted


@cache
def _environment() -> Any:
    from cel_expr_python import cel
    from cel_expr_python.ext import ext_bindings, ext_optional, ext_strings

    kinds = cel.Type
    text, flag, number = kinds.STRING, kinds.BOOL, kinds.INT
    boxed = kinds.Map(text, text)
    one, two, shifts = [[boxed]], [[boxed, boxed]], [[boxed, boxed], [boxed, number]]
    versions = [[text], [text, flag]]
    # Each with its result, its lists of parameters, and its body.
    functions: dict[str, tuple[Any, list[list[Any]], Callable[..., object]]] = {
        "quantity": (boxed, [[text]], _quantity),
        "isQuantity": (flag, [[text]], _accepted_by(_quantity)),
        "semver": (boxed, versions, _semver),
        "isSemver": (flag, versions, _accepted_by(_semver)),
        "compareTo": (number, two, _compare),
        "isGreaterThan": (flag, two, lambda a, b: _compare(a, b) > 0),
        "isLessThan": (flag, two, lambda a, b: _compare(a, b) < 0),
        "add": (boxed, shifts, lambda a, b: {"quantity": str(_amount(a) + _amount(b))}),
        "sub": (boxed, shifts, lambda a, b: {"quantity": str(_amount(a) - _amount(b))}),
        "sign": (number, one, lambda a: _compare(a, {"quantity": "0"})),
        "isInteger": (flag, one, _is_integer),
        "asInteger": (number, one, _integer),
        "asApproximateFloat": (kinds.DOUBLE, one, lambda a: float(_amount(a))),
        "major": (number, one, lambda a: _precedence(a)[0]),
        "minor": (number, one, lambda a: _precedence(a)[1]),
        "patch": (number, one, lambda a: _precedence(a)[2]),
    }
    declared = [
        cel.FunctionDecl(
            name,
            [
                cel.Overload(f"{name}_{at}", result, each, each[0] is boxed, body)
                for at, each in enumerate(overloads)
            ],
        )
        for name, (result, overloads, body) in functions.items()
    ]
    return cel.NewEnv(
        variables={"device": kinds.Map(text, kinds.DYN)},
        extensions=[
            ext_bindings.ExtBindings(),
            ext_optional.ExtOptional(),
            ext_strings.ExtStrings(),
        ],
        functions=declared,
    )
