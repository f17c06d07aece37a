// Makes room for the panel on a node that was saved without it, as far as nothing is in the way.
const LEAST = 70; // a panel this high can be used, and its size is the user's choice
const GAP = 10;

export function growIntoFreeSpace(node, wanted) {
  const [[left, top], [width, height]] = [node.pos, node.size];
  const inputsHeight = node.computeSize()[1];
  if (height - inputsHeight >= LEAST) return;
  const isInLine = ({ pos, size }) => pos[0] < left + width && left < pos[0] + size[0];
  const edges = [
    ...node.graph.nodes.filter(isInLine).map(({ pos }) => pos[1] - LiteGraph.NODE_TITLE_HEIGHT),
    ...node.graph.groups.filter(isInLine).flatMap(({ pos, size }) => [pos[1], pos[1] + size[1]]),
  ];
  const room = Math.min(...edges.filter((edge) => edge > top).map((edge) => edge - GAP - top));
  node.setSize([width, Math.max(height, Math.min(room, inputsHeight + wanted))]);
}
