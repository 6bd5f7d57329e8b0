"""Programs that are graphs, TorchScript's and torch.fx's, as lists of steps and the values that they use.

A graph's printed form will not do: it has file names, and names that depend on what was compiled before.
"""

from typing import Any

import torch

from ray_torchsource._store.identity.digests import hashed

# Loading a saved program adds or drops these, and they compute nothing.
_CASTS = ("prim::unchecked_cast",)


def script_contents(program: Any) -> list[Any]:
    """What decides the result of a scripted, traced or frozen module, or of a scripted function."""
    if not isinstance(program, torch.jit.ScriptModule):
        return _ScriptGraph(program.inlined_graph, None).contents()
    compiled: Any = program._c
    methods = [compiled._get_method(name) for name in sorted(compiled._method_names())]
    graphs = [_ScriptGraph(method.inlined_graph, compiled).contents() for method in methods]
    return [graphs, list(program.parameters())]


class _ScriptGraph:
    """Names each value of a TorchScript graph for how it is computed."""

    def __init__(self, graph: Any, module: Any) -> None:
        self._graph = graph
        self._names: dict[int, str] = {}
        self._steps: list[str] = []
        self._values: list[Any] = []
        # Constants and attributes are named where they are first used, since saving reorders them.
        self._known: dict[int, Any] = {}
        self._state = {"training"} | {node.s("name") for node in graph.findAllNodes("prim::SetAttr")}
        if module is not None:
            self._known[next(graph.inputs()).unique()] = module

    def contents(self) -> list[Any]:
        self._read_block(self._graph)
        return [hashed(*self._steps), self._values]

    def _read_block(self, block: Any) -> None:
        self._name_results(block.inputs())
        for node in block.nodes():
            self._read_node(node)
        self._steps.append(f"return {[self._name(value) for value in block.outputs()]}")

    def _read_node(self, node: Any) -> None:
        kind = node.kind()
        inputs = list(node.inputs())
        if kind == "prim::Constant":
            self._known[node.output().unique()] = _constant(node.output())
        elif kind == "prim::GetAttr" and _is_module(self._known.get(inputs[0].unique())):
            holder = self._known[inputs[0].unique()]
            name = node.s("name")
            self._known[node.output().unique()] = name if name in self._state else holder.getattr(name)
        elif kind in _CASTS:
            self._names[node.output().unique()] = self._name(inputs[0])
        else:
            labels = [node.s(name) for name in node.attributeNames() if node.kindOf(name) == "s"]
            self._steps.append(f"{kind} {labels} {[self._name(value) for value in inputs]}")
            for block in node.blocks():
                self._read_block(block)
            self._name_results(node.outputs())

    def _name_results(self, values: Any) -> None:
        for position, value in enumerate(values):
            self._names[value.unique()] = f"%{len(self._steps)}.{position}"

    def _name(self, value: Any) -> str:
        if value.unique() not in self._known:
            return self._names[value.unique()]
        known = self._known[value.unique()]
        if _is_module(known):
            return "module"
        if known is None or isinstance(known, int | float | str):
            return ascii(known)
        self._values.append(known)
        return "value"


def _is_module(value: Any) -> bool:
    return isinstance(value, torch._C.ScriptModule)


def _constant(value: Any) -> Any:
    if value.type().kind() == "FunctionType":  # Left over from a call that has been inlined.
        return None
    return value.toIValue()


def fx_contents(module: torch.fx.GraphModule) -> list[Any]:
    """The steps of a module that torch.fx or torch.export made. Its weights are its attributes."""
    positions = {node: f"%{position}" for position, node in enumerate(module.graph.nodes)}
    steps = []
    for node in positions:
        arguments = torch.fx.node.map_arg((node.args, node.kwargs), positions.__getitem__)
        steps.append((node.op, node.target, arguments))
    # An exported module's graph returns a flat list, and this holds the names of its outputs.
    return [steps, str(vars(module).get("_out_spec"))]
