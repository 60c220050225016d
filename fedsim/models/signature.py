"""Working out, from its signature, how to call the function or class that makes a user's model."""

import inspect
import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from inspect import Parameter
from typing import Any

from fedsim.data.readers.arrays import channels_last
from fedsim.errors import BadInput, require
from fedsim.util.names import normalise_name


def _names(text: str) -> frozenset[str]:
    return frozenset(map(normalise_name, text.split()))


# Where a role has two sets of names, the second counts only if no parameter has a name from the first.
_ROLES = {
    "classes": (
        _names(
            "num_classes n_classes nb_classes classes num_class n_class class_num class_count num_cls n_cls "
            "number_of_classes out_classes output_classes num_labels n_labels num_categories n_categories"
        ),
        _names(
            "num_outputs n_outputs num_output n_output n_out d_out output_dim out_dim dim_out output_size "
            "out_size out_features output_features out_channels"
        ),
    ),
    "shape": (_names("input_shape in_shape shape sample_shape data_shape x_shape image_shape img_shape"),),
    "features": (
        _names(
            "in_features input_features input_dim in_dim dim_in d_in input_size in_size num_inputs n_inputs "
            "n_input n_in"
        ),
        _names("num_features n_features"),
    ),
    "channels": (
        _names(
            "in_channels in_channel in_chans in_ch input_channels num_input_channels img_channels "
            "image_channels"
        ),
        _names("channels num_channels n_channels"),
    ),
    "side": (_names("image_size img_size"),),
}
_VOCABULARY = _names("vocab_size vocabulary_size vocabulary vocab n_vocab num_tokens n_tokens ntoken")
_CONTEXT = _names("context context_length block_size seq_len sequence_length max_len max_length max_seq_len")
# Words that mark a parameter as something other than the shape or the classes. The second set leaves a doubt,
# as in function(shape, vocab_size).
_NEVER = _names("pretrained weights progress hidden hid dropout width widths depth depths layers blocks")
_SETTINGS = _NEVER | _names(
    "checkpoint path name arch backbone cfg config args hparams device seed layer block filters channels "
    "planes units heads kernel growth drop activation norm vocab embed embedding emb latent"
)
# A name without one of these may well be a list of widths, which a shape would pass for.
_SHAPE_WORDS = _names(
    "shape size dims dimensions input inputs in x sample image img data obs features resolution "
    "unused ignored"
)
_ABBREVIATION = 3
"""A name of at most so many letters, as in `lambda s, c`, says nothing against being the shape."""
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
_WAY_OUT = (
    "Name the parameters input_shape, in_features, in_channels or num_classes and give the others defaults, "
    "or call it from a function(input_shape, classes) of your own."
)


@dataclass(frozen=True)
class Call:
    """The arguments of one call."""

    args: tuple[Any, ...] = ()
    keywords: dict[str, Any] = field(default_factory=dict)
    instead: "Call | None" = None
    """The call to make if the classes turn out to set something other than the number of scores."""

    def __str__(self) -> str:
        keywords = [f"{name}={value}" for name, value in self.keywords.items()]
        return f"({', '.join([*map(str, self.args), *keywords])})"


def calls(function: Callable[..., Any], shape: tuple[int, ...], classes: int) -> list[Call]:
    """The calls that the signature allows, to be tried in order.

    There are several where it leaves the form of an argument open, and the wrong form raises an error:
    `input_size` is a shape to some and a number to others, and `**kwargs` may not take `num_classes`.
    """
    in_order = Call((shape, classes))
    try:
        parameters = _parameters(function)
        # With those that a partial has bound: their names still say what the other parameters are not.
        written = _parameters(function.func) if isinstance(function, partial) else parameters
    except (TypeError, ValueError):
        return [in_order]
    bound = function.keywords if isinstance(function, partial) else {}
    kinds = {each.kind for each in parameters}
    free = [each for each in parameters if each.kind not in _VARIADIC and each.name not in bound]
    roles = _roles([each for each in written if each.kind not in _VARIADIC])
    takes_pair = _takes_shape_and_classes(free, roles, Parameter.VAR_POSITIONAL in kinds)
    try:
        by_name = _by_name(free, roles, shape, classes)
    except BadInput:
        if takes_pair:
            return [in_order]
        raise

    has_classes = "classes" in roles.values() or any(_role_of(name) == "classes" for name in bound)
    open_ended = []
    if Parameter.VAR_KEYWORD in kinds and not has_classes:
        open_ended = [Call(by_name.args, by_name.keywords | {"num_classes": classes})]
    if not takes_pair:
        return [*open_ended, by_name]
    if not any(each.kind in _POSITIONAL for each in free):
        # A wrapper's *args may lead to `pretrained`, so the keyword comes first.
        return [by_name, in_order] if has_classes else [*open_ended, in_order, by_name]
    first = free[0]
    if not has_classes and len(free) > 1 and type(free[1].default) is int:
        # `f(shape, k=10)` takes the classes and `f(shape, w=32)` a width. Only the models can tell.
        in_order = Call((shape, classes), instead=Call((shape,)))
    if first.name in roles:
        return [in_order] if roles[first.name] == "shape" else [in_order, by_name]
    require(
        first.default is None or tuple(first.default) == shape,
        f"cannot tell whether {first.name}={first.default} is the shape of a sample, which is {shape}. "
        f"{_WAY_OUT}",
    )
    return [by_name, in_order] if has_classes else [in_order]


def for_tokens(function: Callable[..., Any], vocabulary: int, length: int) -> Callable[..., Any]:
    """The function with the parameters filled in that ask for the vocabulary, or must have the context."""
    try:
        parameters = [each for each in _parameters(function) if each.kind is not Parameter.POSITIONAL_ONLY]
    except (TypeError, ValueError):
        return function
    bound = function.keywords if isinstance(function, partial) else {}
    values = {}
    for parameter in parameters:
        name = normalise_name(parameter.name)
        if name in _VOCABULARY and parameter.name not in bound:
            values[parameter.name] = vocabulary
        elif name in _CONTEXT and _is_required(parameter):
            values[parameter.name] = length
    return partial(function, **values) if values else function


def _parameters(function: Callable[..., Any]) -> list[Parameter]:
    return list(inspect.signature(function).parameters.values())


def _role_of(name: str) -> str | None:
    return next(
        (role for role, tiers in _ROLES.items() if any(normalise_name(name) in tier for tier in tiers)), None
    )


def _roles(parameters: list[Parameter]) -> dict[str, str]:
    """What each parameter asks for, if its name says so."""
    roles: dict[str, str] = {}
    for role, tiers in _ROLES.items():
        for tier in tiers:
            names = [
                each.name for each in parameters if normalise_name(each.name) in tier and _suits(each, role)
            ]
            roles |= dict.fromkeys(names, role)
            if names:
                break
    return roles


def _suits(parameter: Parameter, role: str) -> bool:
    """Whether the default agrees with the name. `channels=64` is a width, and `classes=["cat"]` no count."""
    if _is_required(parameter) or parameter.default is None:
        return True
    if role == "channels":
        return parameter.default in (1, 3) or normalise_name(parameter.name) in _ROLES["channels"][0]
    if role == "classes":
        return type(parameter.default) is int and not _has_word(parameter.name, _SETTINGS)
    return True


def _takes_shape_and_classes(parameters: list[Parameter], roles: dict[str, str], has_args: bool) -> bool:
    """Whether this can be a function(input_shape, classes), under whatever names."""
    pair = [each for each in parameters if each.kind in _POSITIONAL][:2]
    if len(pair) < 2 and not has_args:
        return False
    if any(_is_required(each) for each in parameters if each not in pair):
        return False
    if not pair:
        return True
    first = pair[0]
    if roles.get(first.name) == "classes" or not _defaults_to(first, (tuple, list)):
        return False
    if first.name not in roles and not _may_be_shape(first.name):
        return False
    if len(pair) == 1:
        return _is_required(first)
    second = pair[1]
    if second.name in roles:
        return roles[second.name] == "classes"
    if _is_required(second):
        # After a number of features or channels, a width is as likely as the classes.
        after_shape = roles.get(first.name, "shape") == "shape"
        return not _has_word(second.name, _NEVER if after_shape else _SETTINGS)
    if "classes" in roles.values() or _has_word(second.name, _SETTINGS):
        return False
    return _defaults_to(second, (int,))


def _may_be_shape(name: str) -> bool:
    if _has_word(name, _SETTINGS):
        return False
    return name.startswith("_") or len(name) <= _ABBREVIATION or _has_word(name, _SHAPE_WORDS)


def _by_name(
    parameters: list[Parameter], roles: dict[str, str], shape: tuple[int, ...], classes: int
) -> Call:
    for role in _ROLES:
        names = [each.name for each in parameters if roles.get(each.name) == role]
        require(len(names) < 2, f"cannot tell which of {' and '.join(names)} takes the {role}. {_WAY_OUT}")
    certain, likely = _sizes(shape, flattens="channels" not in roles.values())
    certain["classes"] = classes
    args = []
    keywords = {}
    for parameter in parameters:
        role = roles.get(parameter.name, "")
        if role in certain:
            value = certain[role]
        elif not _is_required(parameter):
            value = parameter.default
        else:
            require(
                role in likely,
                f"cannot tell what to pass as {parameter.name} for samples of shape {shape}. {_WAY_OUT}",
            )
            value = likely[role]
        if parameter.kind is Parameter.POSITIONAL_ONLY:
            args.append(value)
        elif role in certain or _is_required(parameter):
            keywords[parameter.name] = value
    return Call(tuple(args), keywords)


def _sizes(shape: tuple[int, ...], flattens: bool) -> tuple[dict[str, Any], dict[str, Any]]:
    """The values of the roles: those that overrule a default, and those that only stand in for none."""
    certain: dict[str, Any] = {"shape": shape}
    likely = {}
    if len(shape) == 1:
        certain["features"] = shape[0]
    if len(shape) == 3:
        channels, height, width = (shape[2], *shape[:2]) if channels_last(shape) else shape
        certain["channels"] = channels
        if flattens:
            likely["features"] = math.prod(shape)
        if height == width:
            likely["side"] = height
    return certain, likely


def _is_required(parameter: Parameter) -> bool:
    return parameter.default is Parameter.empty


def _defaults_to(parameter: Parameter, types: Iterable[type]) -> bool:
    return _is_required(parameter) or parameter.default is None or type(parameter.default) in types


def _has_word(name: str, words: frozenset[str]) -> bool:
    own_words = re.findall("[A-Z]?[a-z]+|[A-Z]+", name)
    return not words.isdisjoint(map(str.lower, own_words))
