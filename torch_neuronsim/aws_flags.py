"""Reads the flags of AWS's compiler, and AWS's environment variables, as options."""

import difflib
import re
import shlex
from collections.abc import Sequence
from typing import Any

from . import environment
from .errors import OptionError

Flags = str | Sequence[str] | None

_VALUED = {
    "--target": "target",
    "--auto-cast": "auto_cast",
    "--auto-cast-type": "auto_cast_type",
    **dict.fromkeys(("--logical-nc-config", "-lnc", "--lnc"), "logical_nc_config"),
    "--native-int64": "native_int64",
    "--implicit-integer-downcast": "implicit_integer_downcast",
    "--cache_dir": "cache_dir",
}
_SWITCHES = {"--no_cache": ("cache", False), "--enable-saturate-infinity": ("saturate_infinity", True)}
# Flags that would change results, each with its remedy.
_REFUSED = {
    "--disable-mixed-precision-accumulation": "Sums are always float32 here; leave it out",
    "--activation-funcs-on-gpsimd": "Activations always run on the Scalar engine here; leave it out",
    **dict.fromkeys(("--fast-math", "--fp32-cast"), "Use --auto-cast and --auto-cast-type"),
}
_ALWAYS_ON = "--enable-mixed-precision-accumulation"
# The value of each is more flags.
_NESTING = ("--tensorizer-options", "--internal-hlo2tensorizer-options")
# Weakest first.
_FLAG_OF_VARIABLE = {
    "NEURON_PLATFORM_TARGET_OVERRIDE": "--target",
    "NEURON_RT_VIRTUAL_CORE_SIZE": "--lnc",
    "NEURON_LOGICAL_NC_CONFIG": "--lnc",
}
_STOCHASTIC = "NEURON_RT_STOCHASTIC_ROUNDING_EN"


def requested(compiler_args: Flags) -> dict[str, Any]:
    """The options that AWS's variables set, overridden by NEURON_CC_FLAGS, overridden by `compiler_args`."""
    found: dict[str, Any] = {}
    for variable, flag in _FLAG_OF_VARIABLE.items():
        if value := environment.variables().get(variable, "").strip():
            found |= _from_flags([f"{flag}={value}"], variable)
    found |= _from_flags(environment.variables().get("NEURON_CC_FLAGS"), "NEURON_CC_FLAGS")
    found |= _from_flags(compiler_args, "compiler_args")
    found["stochastic_rounding"] = _is_on(_STOCHASTIC)
    seed = environment.variables().get("NEURON_RT_STOCHASTIC_ROUNDING_SEED") or "0"
    if not seed.isdecimal():
        raise OptionError(f"NEURON_RT_STOCHASTIC_ROUNDING_SEED is {seed!r}; set it to a whole number.")
    return found | {"stochastic_rounding_seed": int(seed)}


def bf16_variable() -> str | None:
    """The variable, if any, that has XLA hold float32 tensors as bfloat16."""
    return next(filter(_is_on, ("XLA_USE_BF16", "XLA_DOWNCAST_BF16")), None)


def bf16_options(narrows: bool = True) -> dict[str, Any]:
    """What that variable implies. It acts before AWS's compiler does, so no flag undoes it."""
    if not bf16_variable():
        return {}
    casts = {"auto_cast": "all", "auto_cast_type": "bf16"} if narrows else {}
    return {"stochastic_rounding": _is_on(_STOCHASTIC, default=True), **casts}


def _is_on(variable: str, default: bool = False) -> bool:
    value = environment.variables().get(variable, "").strip().lower()
    if value not in ("", "0", "1", "false", "true"):
        raise OptionError(f"{variable} is {value!r}; set it to 1 or 0.")
    return value in ("1", "true") if value else default


def _from_flags(flags: Flags, source: str) -> dict[str, Any]:
    """The options that flags set. Those that only tune AWS's compiler are passed over."""
    words = _words(flags, source)
    found: dict[str, Any] = {}
    while words:
        flag, equals, value = words.pop(0).partition("=")
        if flag in _VALUED:
            if not equals and (not words or words[0].startswith("-")):
                raise OptionError(f"{flag} in {source} has no value; write {flag}=VALUE.")
            found[_VALUED[flag]] = value if equals else words.pop(0)
        elif flag in _SWITCHES or flag == _ALWAYS_ON:
            if equals and value.lower() not in ("1", "true"):
                raise OptionError(f"{flag} in {source} takes no value; write it alone, or leave it out.")
            found.update([_SWITCHES[flag]] if flag in _SWITCHES else [])
        elif flag in _REFUSED:
            raise OptionError(f"{flag} in {source} changes results, and is not simulated. {_REFUSED[flag]}.")
        elif flag in _NESTING:
            words[:0] = _words(value if equals or not words else words.pop(0), source)
        elif (equals or not flag[:1].isalnum()) and (meant := _near_miss(flag)):
            raise OptionError(f"Unknown flag {flag!r} in {source}. Did you mean {meant!r}?")
    if found.get("logical_nc_config", "").isdecimal():
        found["logical_nc_config"] = int(found["logical_nc_config"])
    return found


def _words(flags: Flags, source: str) -> list[str]:
    if not isinstance(flags, str | list | tuple | None):
        raise OptionError(f"{source} takes a string or a list of strings, not {flags!r}.")
    try:
        if isinstance(flags, str):
            return shlex.split(flags)
        return [word for item in flags or () for word in _item_words(str(item).strip())]
    except ValueError as error:
        raise OptionError(f"{source} cannot be read ({error}); check its quotes: {flags!r}") from None


def _item_words(item: str) -> list[str]:
    """An item of a list may hold several words. A lone value, or `--flag=value`, keeps its spaces."""
    return shlex.split(item) if re.search(r"""\s-|^-[^=\s]+(\s|=['"])""", item) else [item]


def _near_miss(flag: str) -> str | None:
    """The flag with an effect that this one resembles, apart from its dashes, its case or a few letters."""

    def letters(name: str) -> str:
        return re.sub(r"^[-\u2010-\u2015]+", "", name).lower().replace("_", "-")

    known = {letters(each): each for each in (*_VALUED, *_SWITCHES, *_REFUSED, _ALWAYS_ON)}
    close = difflib.get_close_matches(letters(flag), known, n=1, cutoff=0.8)
    close += [each for each in known if sorted(each) == sorted(letters(flag))]
    return known[close[0]] if close else None
