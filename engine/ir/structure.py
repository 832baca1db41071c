"""The wiring of a graph as it comes in: what it captures, the order of its nodes, and how large it really is."""

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from heapq import heappop, heappush

from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto

from engine.errors import Refused, TooLarge, invalid_graph, quoted
from engine.limits import Limits

FunctionKey = tuple[str, str, str]
"""A function's domain, name and overload."""


def subgraphs(node: NodeProto) -> list[GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.type == AttributeProto.GRAPH]


def reads(node: NodeProto) -> Iterator[str]:
    yield from filter(None, node.input)
    for graph in subgraphs(node):
        yield from captured_names(graph)


def captured_names(graph: GraphProto) -> list[str]:
    """What a branch or body takes from outside, in order of first use."""
    local = {entry.name for entry in graph.input} | {tensor.name for tensor in graph.initializer}
    local.update(sparse.values.name for sparse in graph.sparse_initializer)
    local.update(name for node in graph.node for name in node.output)
    used = [name for node in graph.node for name in reads(node)] + [output.name for output in graph.output]
    return [name for name in dict.fromkeys(used) if name not in local]


def in_running_order(nodes: Sequence[NodeProto], defined: Container[str]) -> list[NodeProto]:
    """`nodes`, each after those it reads from and otherwise in the order given."""
    producers = {name: index for index, node in enumerate(nodes) for name in node.output}
    needs = [[name for name in dict.fromkeys(reads(node)) if name not in defined] for node in nodes]
    if missing := list(dict.fromkeys(name for names in needs for name in names if name not in producers)):
        raise undefined(missing)
    waiting = [len(names) for names in needs]
    users: list[list[int]] = [[] for _ in nodes]
    for index, names in enumerate(needs):
        for name in names:
            users[producers[name]].append(index)
    ready = [index for index, count in enumerate(waiting) if not count]
    ordered = []
    while ready:
        ordered.append(nodes[index := heappop(ready)])
        for user in users[index]:
            waiting[user] -= 1
            if not waiting[user]:
                heappush(ready, user)
    if stuck := [name for node, count in zip(nodes, waiting) if count for name in node.output]:
        raise invalid_graph(f"The graph has a cycle: {quoted(stuck)} can never be computed.", tensors=stuck[:100])
    return ordered


def undefined(names: list[str]) -> Refused:
    detail = f"The graph uses {quoted(names)}, which no input, initializer or node defines."
    return invalid_graph(detail, tensors=[name[:120] for name in names[:100]])


def check_size(nodes: Sequence[NodeProto], functions: Mapping[FunctionKey, FunctionProto], limits: Limits) -> None:
    """Refuse recursion, and a few lines of functions that expand to more than any runtime could load."""
    sizes: dict[FunctionKey, tuple[int, int]] = {}

    def measure(nodes: Iterable[NodeProto], callers: tuple[FunctionKey | None, ...]) -> tuple[int, int]:
        check_nesting(len(callers), limits)
        total = depth = 0
        for node in nodes:
            inner = [measure(graph.node, (*callers, None)) for graph in subgraphs(node)]
            if (key := (node.domain, node.op_type, node.overload)) in functions:
                if key in callers:
                    raise invalid_graph(f"The function {quoted([key[1]])} is recursive: it calls itself.")
                if key not in sizes:
                    sizes[key] = measure(functions[key].node, (*callers, key))
                inner.append(sizes[key])
            total += 1 + sum(size for size, _ in inner)
            depth = max([depth, *(1 + below for _, below in inner)])
        return total, depth

    total, depth = measure(nodes, ()) if functions else (len(nodes), 0)
    check_nesting(depth, limits)
    check_nodes(total, limits)


def check_nodes(count: int, limits: Limits) -> None:
    if count > limits.max_nodes:
        raise TooLarge(
            "too_many_nodes",
            f"With its functions expanded the model has {count:,} nodes, over the limit of {limits.max_nodes:,} "
            "(GRADSTITCH_MAX_NODES).",
        )


def check_nesting(depth: int, limits: Limits) -> None:
    if depth > limits.max_nesting:
        raise TooLarge(
            "too_deeply_nested",
            f"Functions, branches and bodies are nested more than {limits.max_nesting} deep (GRADSTITCH_MAX_NESTING).",
        )
