// A result on its picture, by the same names as `serving predict --draw`.

const LONGEST_SIDE = 1600;

// The boxes and the classes in a reply, each with its words. An output's name may follow `NODE/`.
function findings(reply) {
  const nodes = Object.keys(reply).map((name) => name.slice(0, name.lastIndexOf("/") + 1));
  const list = (node, name) => (Array.isArray(reply[node + name]) ? reply[node + name] : null);
  const score = (value) => (typeof value === "number" ? value.toFixed(2) : "");
  const boxed = nodes.filter((node) => list(node, "boxes")?.every((box) => box?.length === 4 && box[0]?.length === 2));
  const reader = boxed.find((node) => list(node, "texts")) ?? boxed[0];
  if (reader !== undefined) {
    const [texts, scores] = ["texts", "box_scores"].map((name) => list(reader, name)?.flat());
    return list(reader, "boxes").map((box, index) => ({ box, words: String(texts?.[index] ?? score(scores?.[index])) }));
  }
  const names = (node) => list(node, "labels") ?? list(node, "classes");
  const classifier = nodes.find(names);
  if (classifier === undefined) return [];
  const scores = list(classifier, "scores")?.flat();
  return names(classifier).flat().slice(0, 10).map((label, index) => ({ words: `${label} ${score(scores?.[index])}`.trim() }));
}

// A browser turns the picture upright as the server does, so the boxes fit it.
async function drawResult(file, found) {
  const [image, canvas] = [await createImageBitmap(file), byId("picture")];
  const scale = LONGEST_SIDE / Math.max(image.width, image.height);
  Object.assign(canvas, { width: image.width * scale || 1, height: image.height * scale || 1, hidden: false });
  const pen = canvas.getContext("2d");
  pen.drawImage(image, 0, 0, canvas.width, canvas.height);
  image.close();
  const plate = (words, x, y, size) => {
    Object.assign(pen, { font: `${size * 0.8}px system-ui, sans-serif`, textBaseline: "middle", fillStyle: "#0b6aa8e0" });
    pen.fillRect(x, y, pen.measureText(words).width + size / 2, size);
    pen.fillStyle = "#fff";
    pen.fillText(words, x + size / 4, y + size / 2);
  };
  Object.assign(pen, { strokeStyle: "#0b6aa8", lineWidth: 4 });
  found.forEach(({ box, words }, index) => {
    const row = canvas.width / 24;
    if (!box) return plate(words, row / 4, row / 4 + index * row * 1.1, row);
    const corners = box.map(([x, y]) => [x * scale, y * scale]);
    pen.stroke(new Path2D(`M${corners.join("L")}Z`));
    const [[x, y], right, , below] = corners;
    const size = Math.min(40, Math.max(16, 0.7 * Math.hypot(below[0] - x, below[1] - y)));
    pen.translate(x, y);
    pen.rotate(Math.atan2(right[1] - y, right[0] - x));
    if (words) plate(words, -2, y < size ? 0 : -size, size);
    pen.resetTransform();
  });
}
