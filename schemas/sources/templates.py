"""The settings' templates and expressions, in Jinja's sandbox.

A payload is only ever data: its text is never compiled, and its fields are never Python's.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from typing import Any, cast

import msgspec
from jinja2 import StrictUndefined, TemplateSyntaxError, Undefined, UndefinedError, meta, nodes
from jinja2.environment import TemplateExpression
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from ..bodies.lenient import well_formed
from ..errors import Refusal
from ..settings.environment import SetupError
from .meter import Meter, Overrun

Variables = dict[str, Any]
VARIABLES = ("payload", "delivery", "event", "headers")

_PLAIN = (dict, list, str, int, float, type(None))
# Rendering never pauses, so one meter serves every template.
_meter = Meter()


class _Null(Undefined):
    """JSON's null, which prints as nothing, even through a filter or a string's method."""

    __slots__ = ()
    __hash__ = Undefined.__hash__

    def __eq__(self, other: object) -> bool:
        return other is None or isinstance(other, _Null)

    def __getattr__(self, name: str) -> Any:
        return getattr("", name)


def _plain(value: object) -> object:
    """For what a template can make and JSON lacks. A missing field raises here."""
    if isinstance(value, _Null):
        return None
    return str(value) if isinstance(value, str) else list(cast(Iterable[object], value))


_encode = msgspec.json.Encoder(enc_hook=_plain).encode


def as_json(value: object, indent: int | None = None) -> str:
    try:
        text = _encode(value).decode()
    except UnicodeEncodeError:  # Half an emoji, which only an escape can spell.
        separators = None if indent else (",", ":")
        text = json.dumps(
            value, default=_plain, ensure_ascii=False, indent=indent or None, separators=separators
        )
        return text.encode(errors="backslashreplace").decode()
    return msgspec.json.format(text, indent=indent) if indent else text


def _text(value: object) -> str:
    if isinstance(value, str | Undefined):
        return _meter.printed(str(value))
    return "" if value is None else _meter.printed(as_json(value))


class Sandbox(ImmutableSandboxedEnvironment):
    """`missing` and `null` are what a field reads as when it is absent, and when it is null."""

    def __init__(self, missing: type[Undefined], null: type[Undefined]) -> None:
        super().__init__(undefined=missing, finalize=_text, keep_trailing_newline=True)
        self._null = null
        cast(Variables, self.filters).update(_field=self._field, tojson=as_json)
        cast(Variables, self.filters).update(_turns=_meter.turns, _turn=_meter.turn)
        cast(Variables, self.tests).update(none=_Null().__eq__)

    def getitem(self, obj: Any, argument: Any) -> Any:
        return self._field(obj, str(argument), argument)

    def _field(self, value: Any, path: str, *steps: Any) -> Any:
        for step in steps:
            try:
                value = value[step]
            except (TypeError, LookupError, UndefinedError):
                if isinstance(value, (*_PLAIN, Undefined)):
                    return self.undefined(f"The payload lacks {path}")
                value = self.getattr(value, step)  # Of Jinja's own objects, such as `loop`.
        return self._null(f"{path} is null") if value is None else value


# A prompt may quote an empty field, but a null in an id would make unrelated events one.
PROMPTS = Sandbox(missing=StrictUndefined, null=_Null)
NAMES = Sandbox(missing=StrictUndefined, null=StrictUndefined)
# Events of no interest seldom have the fields of those that are.
FILTERS = Sandbox(missing=_Null, null=_Null)


class _Fields(NodeTransformer):
    """Makes `a.b[0]` one lookup that knows its whole name. Jinja's own would take `order.items`
    for a method, and would report a missing field by its last step alone."""

    def visit_Getattr(self, node: nodes.Getattr | nodes.Getitem) -> nodes.Node:
        root, steps, path = cast(nodes.Expr, node), list[nodes.Expr](), ""
        while isinstance(root, nodes.Getattr | nodes.Getitem):
            step = nodes.Const(root.attr) if isinstance(root, nodes.Getattr) else root.arg
            if isinstance(step, nodes.Slice):
                break
            path = (f".{step.value}" if isinstance(step, nodes.Const) else "[...]") + path
            steps.insert(0, self.visit(step))
            root = root.node
        if not steps:
            return self.generic_visit(node)
        name = nodes.Const(root.name + path if isinstance(root, nodes.Name) else path.lstrip("."))
        return nodes.Filter(self.visit(root), "_field", [name, *steps], [], None, None)

    visit_Getitem = visit_Getattr

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        node.iter = nodes.Filter(node.iter, "_turns", [], [], None, None)
        check = nodes.Filter(nodes.Name("loop", "load"), "_turn", [], [], None, None)
        node.body.insert(0, nodes.ExprStmt(check))
        return node

    def visit_Call(self, node: nodes.Call) -> nodes.Node:
        if isinstance(method := node.node, nodes.Getattr):
            node.node = method.node
            self.generic_visit(node)
            node.node = nodes.Getattr(node.node, method.attr, "load")
            return node
        return self.generic_visit(node)


class Template:
    """One setting. Raises SetupError if it is wrong, and Refusal if an event does not fit it."""

    def __init__(
        self,
        setting: str,
        source: str,
        sandbox: Sandbox,
        *,
        variables: tuple[str, ...] | None = VARIABLES,
    ) -> None:
        """With `variables` of None it may read any, and its user looks at `reads`."""
        self._setting = setting
        try:
            tree = self._parse(source, sandbox)
            tree.set_environment(sandbox)
            self.reads = meta.find_undeclared_variables(tree)
            _check(tree, self.reads, variables or tuple(self.reads), sandbox)
            self._loops = tree.find(nodes.For) is not None
            tree = _Fields().visit(tree).set_lineno(1).set_environment(sandbox)
            self._template = sandbox.from_string(tree)
        except TemplateSyntaxError as error:
            raise SetupError(f"{setting}: {error.message} (line {error.lineno})") from None
        # Jinja copies these for each rendering, and a plain dict is the quickest to copy.
        self._template.globals = dict(self._template.globals)

    def _parse(self, source: str, sandbox: Sandbox) -> nodes.Template:
        return sandbox.parse(source)

    def _run(self, variables: Variables) -> Any:
        if self._loops:
            return _meter.join(self._template.generate(variables))
        return self._template.render(variables)

    def __call__(self, variables: Variables) -> Any:
        _meter.reset()
        try:
            return self._run(variables)
        except Overrun as overrun:
            raise Refusal("too_large", f"{overrun}, in {self._setting}") from None
        except UndefinedError as error:
            raise self.misfit(str(error)) from None
        except Exception as error:  # Only its kind: a message might quote the payload.
            raise self.misfit(f"The payload cannot be rendered ({type(error).__name__})") from None

    def misfit(self, why: str) -> Refusal:
        return Refusal("invalid_request", f"{why}, in {self._setting}")


class Expression(Template):
    """Gives a value, not text."""

    def _parse(self, source: str, sandbox: Sandbox) -> nodes.Template:
        source = source.strip()
        braced = source if source.startswith("{{") else f"{{{{ {source} }}}}"
        match sandbox.parse(braced).body:
            case [nodes.Output(nodes=[value])]:
                return nodes.Template([nodes.Assign(nodes.Name("result", "store"), value)])
            case _:
                raise TemplateSyntaxError("must be one expression", 1)

    def _run(self, variables: Variables) -> Any:
        value = TemplateExpression(self._template, undefined_to_none=False)(variables)
        # Lazy and missing values fail only when they are used, which must happen here.
        lazy = isinstance(value, (Iterator, StrictUndefined))
        return list(cast(Any, value)) if lazy else cast(Any, value)


def _check(
    tree: nodes.Template, reads: set[str], variables: tuple[str, ...], sandbox: Sandbox
) -> None:
    """Refuse now what Jinja would find only when an event comes."""
    if unknown := reads - set(variables):
        why = f"{min(unknown)} is not a variable. There are {', '.join(variables)}"
        raise TemplateSyntaxError(why, 1)
    if list(meta.find_referenced_templates(tree)):
        raise TemplateSyntaxError("a template cannot load another", 1)
    known = {nodes.Filter: cast(Variables, sandbox.filters), nodes.Test: sandbox.tests}
    for kind, names in known.items():
        for node in tree.find_all(kind):
            if node.name not in names:
                raise TemplateSyntaxError(f"No {kind.__name__.lower()} named {node.name!r}", 1)


class Body:
    """The model request. Only its strings vary, so no payload can change its structure."""

    def __init__(self, setting: str, body: dict[str, Any], *, variables: tuple[str, ...]) -> None:
        self._variables = variables
        self.reads: set[str] = set()
        self._shape = self._compile(setting, body)

    def _compile(self, setting: str, node: object) -> object:
        if isinstance(node, dict):
            pairs = cast(Variables, node).items()
            return {key: self._compile(f"{setting}.{key}", value) for key, value in pairs}
        if isinstance(node, list):
            items = enumerate(cast(list[object], node))
            return [self._compile(f"{setting}.{index}", value) for index, value in items]
        if not isinstance(node, str) or not is_template(node):
            return node
        template = Template(setting, node, PROMPTS, variables=self._variables)
        self.reads |= template.reads
        return template

    def __call__(self, variables: Variables) -> bytes:
        return msgspec.json.encode(
            self._shape, enc_hook=lambda template: well_formed(template(variables))
        )


def is_template(text: str) -> bool:
    return "{{" in text or "{%" in text
