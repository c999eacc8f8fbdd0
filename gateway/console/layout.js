// Where things go. Nothing here touches the page.

// Each node's children, breadth first from `root`. One that no link reaches keeps its last parent.
function treeOf(root, ids, links, parents) {
  const neighbours = new Map(ids.map((id) => [id, []]));
  for (const [a, b] of links) {
    neighbours.get(a)?.push(b);
    neighbours.get(b)?.push(a);
  }
  for (const id of parents.keys()) if (!neighbours.has(id)) parents.delete(id);
  const reached = new Set([root]);
  for (const id of reached) {
    for (const next of neighbours.get(id) ?? []) {
      if (!reached.has(next)) parents.set(next, id);
      reached.add(next);
    }
  }
  const children = new Map(ids.map((id) => [id, []]));
  for (const id of ids.filter((id) => id !== root)) {
    children.get(reached.has(parents.get(id)) ? parents.get(id) : root)?.push(id);
  }
  return children;
}

// Rings around `root`, within the unit circle. `parents` remembers, so the dead keep their place.
export function rings(root, ids, links, parents) {
  const children = treeOf(root, ids, links, parents);
  const polar = new Map();
  let leaves = 0;
  function place(id, depth) {
    const first = leaves;
    for (const child of children.get(id)) place(child, depth + 1);
    const isLeaf = leaves === first;
    if (isLeaf) leaves += 1;
    polar.set(id, { depth, isLeaf, turn: (first + leaves - 1) / 2 });
  }
  place(root, 0);
  const deepest = Math.max(1, ...[...polar.values()].map(({ depth }) => depth));
  const spot = ({ depth, isLeaf, turn }) => {
    const angle = Math.PI * (1 + (2 * turn) / leaves);
    const reach = isLeaf && depth ? 1 : depth / deepest; // the rim has the most room
    return { x: Math.cos(angle) * reach, y: Math.sin(angle) * reach };
  };
  return new Map([...polar].map(([id, at]) => [id, spot(at)]));
}

// Nodes in columns, so that every edge leads right except those that close a loop.
export function columns(nodes, edges) {
  const targets = new Map(nodes.map((node) => [node, []]));
  for (const { source, target } of edges) targets.get(source).push(target);
  const [seen, order] = [new Set(), []];
  function visit(node) {
    if (seen.has(node)) return;
    seen.add(node);
    targets.get(node).forEach(visit);
    order.unshift(node);
  }
  nodes.forEach(visit);
  const rank = new Map(order.map((node, index) => [node, index]));
  const depth = new Map(nodes.map((node) => [node, 0]));
  for (const node of order) {
    for (const target of targets.get(node).filter((target) => rank.get(target) > rank.get(node))) {
      depth.set(target, Math.max(depth.get(target), depth.get(node) + 1));
    }
  }
  const found = [];
  for (const node of nodes) (found[depth.get(node)] ??= []).push(node);
  return found;
}
