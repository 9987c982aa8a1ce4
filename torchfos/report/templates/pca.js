// Draws the scatter plot of the scores from pca_report.py.
const getElement = (id) => document.getElementById(id);
const data = JSON.parse(getElement("scatter-data").textContent);
const svg = getElement("scatter"), menus = ["x", "y", "color"].map((name) => getElement(`scatter-${name}`));
const LEFT = 50, RIGHT = 610, TOP = 10, BOTTOM = 395;

function appendShape(parent, tag, attributes, text = "") {
  const shape = parent.appendChild(document.createElementNS(svg.namespaceURI, tag));
  for (const [name, value] of Object.entries(attributes)) shape.setAttribute(name, value);
  shape.textContent = text;
  return shape;
}

function createScale(values, start, end) {
  const low = Math.floor(values.reduce((a, b) => Math.min(a, b)) - 0.1), high = Math.ceil(values.reduce((a, b) => Math.max(a, b)) + 0.1);
  const step = Math.ceil((high - low) / 10);
  const ticks = Array.from({ length: high - low + 1 }, (_, i) => low + i).filter((tick) => tick % step === 0);
  return { ticks, map: (value) => start + ((value - low) / (high - low)) * (end - start) };
}

function renderScatterPlot() {
  const [xAxis, yAxis] = menus.slice(0, 2).map((menu) => data.axes[menu.selectedIndex]);
  const column = data.columns[menus[2].selectedIndex];
  const x = createScale(xAxis.values, LEFT, RIGHT), y = createScale(yAxis.values, BOTTOM, TOP);
  const appendLabel = (attributes, text) => appendShape(svg, "text", { "text-anchor": "middle", fill: "currentColor", ...attributes }, String(text).replace(/^-/, "−"));
  svg.replaceChildren();
  for (const tick of x.ticks) {
    appendShape(svg, "path", { d: `M${x.map(tick)} ${TOP}V${BOTTOM}`, stroke: tick ? "#8882" : "#8888" });
    appendLabel({ x: x.map(tick), y: BOTTOM + 16 }, tick);
  }
  for (const tick of y.ticks) {
    appendShape(svg, "path", { d: `M${LEFT} ${y.map(tick)}H${RIGHT}`, stroke: tick ? "#8882" : "#8888" });
    appendLabel({ x: LEFT - 14, y: y.map(tick) + 4 }, tick);
  }
  appendLabel({ x: (LEFT + RIGHT) / 2, y: BOTTOM + 38 }, xAxis.name);
  appendLabel({ transform: `translate(14 ${(TOP + BOTTOM) / 2}) rotate(-90)` }, yAxis.name);
  data.ids.forEach((id, i) => {
    const fill = column?.colors[column.codes[i]] ?? data.missingColor, r = data.ids.length > 500 ? 2.5 : 4.5;
    appendShape(appendShape(svg, "circle", { cx: x.map(xAxis.values[i]), cy: y.map(yAxis.values[i]), r, fill, opacity: 0.85 }), "title", {}, id);
  });
  const entries = [...(column?.legend ?? []), ...(column?.codes.includes(-1) ? [[-1, "missing"]] : [])];
  getElement("scatter-legend").replaceChildren(...entries.map(([code, label]) => {
    const entry = document.createElement("span"), marker = document.createElement("span");
    marker.style.color = column.colors[code] ?? data.missingColor;
    marker.textContent = "● ";
    entry.append(marker, label);
    return entry;
  }));
}

for (const menu of menus) menu.addEventListener("change", renderScatterPlot);
renderScatterPlot();
