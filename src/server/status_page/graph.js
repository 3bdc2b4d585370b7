// A workflow as boxes and arrows, from left to right.

const BOX = { height: 42, gap: 26, pitch: 56, letter: 7.3, longest: 22 };

function shortened(text) {
  const letters = [...text];
  return letters.length > BOX.longest ? `${letters.slice(0, BOX.longest - 1).join("")}…` : text;
}

// Chinese and its like take two columns of a fixed-width font.
const textWidth = (text) => [...text].reduce((sum, letter) => sum + (letter > "\u2e7f" ? 2 : 1), 0) * BOX.letter;

// Columns by distance from the request. An edge that passes a column takes a place in it, so it crosses no box.
function layOut(nodes) {
  const [columns, places, edges] = [[], [], []];
  const put = (column, place) => ((columns[column] ??= []).push(Object.assign(place, { column })), place);
  for (const node of nodes) {
    const column = Math.max(0, ...node.inputs.map((from) => places[from].column + 1));
    const detail = node.op === "infer" && node.model && node.model !== node.name ? node.model : node.op;
    places.push(put(column, { node, lines: [node.name, detail].map(shortened) }));
    for (let from of node.inputs.map((position) => places[position])) {
      const way = [from];
      while (from.column + 1 < column) way.push((from = put(from.column + 1, { lines: [] })));
      edges.push([...way, places.at(-1)]);
    }
  }
  const height = Math.max(...columns.map((column) => column.length)) * BOX.pitch;
  let left = 1;
  for (const column of columns) {
    const width = 16 + Math.max(...column.flatMap((place) => place.lines).map(textWidth));
    const top = (height - column.length * BOX.pitch) / 2;
    column.forEach((place, row) => Object.assign(place, { left, width, y: top + (row + 0.5) * BOX.pitch }));
    left += width + BOX.gap;
  }
  return { places, edges, height, width: left - BOX.gap + 1 };
}

function arrow(way) {
  const steps = way.slice(1).map(({ left, width, y, node }, index) => {
    const bend = left - BOX.gap / 2;
    return `C${bend} ${way[index].y} ${bend} ${y} ${left - 5} ${y}` + (node ? "h4m-5 -4l5 4l-5 4" : `h${width + 5}`);
  });
  return svg("path", { d: `M${way[0].left + way[0].width} ${way[0].y}${steps.join("")}` });
}

function box({ node, lines, left, width, y }) {
  return svg(
    "g",
    { class: ["reader", "response"].includes(node.op) ? "end" : "runs" },
    svg("title", {}, `${node.name}: ${node.op}${node.model ? `, model ${node.model}` : ""}`),
    svg("rect", { x: left, y: y - BOX.height / 2, width, height: BOX.height, rx: 6 }),
    lines.map((line, row) => svg("text", { x: left + width / 2, y: y - 3 + 15 * row }, line)),
  );
}

function drawGraph({ name, nodes }) {
  const { places, edges, width, height } = layOut(nodes);
  const frame = { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": `The workflow ${name}` };
  const picture = svg("svg", frame, edges.map(arrow), places.map(box));
  Object.assign(picture.style, { width: `${width}px`, minWidth: `${width * 0.7}px` });
  return html("div", { class: "graph" }, picture);
}

function serviceCard({ name, version, graphs, error }) {
  const others = graphs.map((graph) => graph.name).filter((each) => each !== name);
  const note = others.length ? others.join(", then ") : `version ${version}`;
  const head = html("div", { class: "row" }, html("h3", {}, name), html("span", { class: "soft" }, note));
  return html("section", { class: "card" }, head, error && problem(error), graphs.map(drawGraph));
}
