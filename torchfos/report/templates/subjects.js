// Sorts the table of subjects.html, and draws the selected subject from subject_viewer.py.
const getElement = (id) => document.getElementById(id);
const table = document.querySelector("#subject-table table"), headings = [...table.tHead.rows[0].cells];
const collator = new Intl.Collator("en", { numeric: true });
let data, faces, view, subject; // They are created for the first subject that is selected.

// Numbers start with the largest, and missing ones are always last.
function sortRows(heading) {
  const isText = heading.classList.contains("text"), isAscending = heading.ariaSort ? heading.ariaSort === "descending" : isText;
  const sign = isAscending ? 1 : -1, body = table.tBodies[0];
  const entries = Array.from(body.rows, (row) => {
    const cell = row.cells[heading.cellIndex];
    return { row, key: isText ? cell.textContent : Number(cell.dataset.value) };
  });
  entries.sort(({ key: a }, { key: b }) => (isText ? sign * collator.compare(a, b) : Number.isNaN(a) - Number.isNaN(b) || sign * (a - b) || 0));
  for (const { row } of entries) body.append(row);
  for (const other of headings) other.ariaSort = other === heading ? (isAscending ? "ascending" : "descending") : null;
  getElement("subject-table").scrollTop = 0;
}

function decodePoints({ origin, steps, levels }) {
  const packed = decodeArray(levels, Uint32Array), bits = data.coordinateBits;
  return Float32Array.from({ length: 3 * packed.length }, (_, i) => {
    const k = i % 3;
    return origin[k] + steps[k] * ((packed[(i - k) / 3] >> (bits * k)) & (2 ** bits - 1));
  });
}

// Without correspondence, a point belongs to the component of the nearest vertex.
function findComponents(points, vertices) {
  if (data.hasCorrespondence || data.componentNames.length < 2) return view.components;
  return view.components.map((_, i) => {
    let nearest = 0, minimum = Infinity;
    for (let j = 0; j < vertices.length; j += 3) {
      const distance = (points[3 * i] - vertices[j]) ** 2 + (points[3 * i + 1] - vertices[j + 1]) ** 2 + (points[3 * i + 2] - vertices[j + 2]) ** 2;
      if (distance < minimum) [nearest, minimum] = [j / 3, distance];
    }
    return view.components[nearest];
  });
}

function createView() {
  data = JSON.parse(getElement("subject-data").textContent);
  getElement("subject-viewer").hidden = false;
  view = new SurfaceView(getElement("subject-viewer"), data, {
    getBounds(component) {
      const components = [...view.components, ...subject.outline.components];
      return computeBounds([...subject.deformed, ...subject.outline.positions], components, component);
    },
    describeVertex: (vertex) => `about ${formatNumber(subject.distances[vertex], data.legend.unit, 2)} from the subject`,
  });
  faces = decodeFaces(data.faces, view.components.length);
}

function drawSubject() {
  const isVisible = getElement("subject-visibility").checked, style = data.hasCorrespondence ? "Blue lines" : "Blue dots";
  view.setGeometry(subject.deformed, faces, isVisible ? subject.outline : null);
  view.setValues(subject.distances, data.legend);
  getElement("subject-caption").textContent = `${isVisible ? `${style}: ${subject.id}. ` : ""}Surface: the template registered to ${subject.id}, colored by the distance that remains.`;
}

// The camera keeps its direction from one subject to the next.
function selectSubject(button) {
  const isFirst = !view;
  if (isFirst) createView();
  if (!view.isSupported) return;
  const { deformed, points, distances, maxDistance } = data.subjects[button.value];
  const vertices = decodePoints(deformed), positions = decodePoints(points);
  subject = {
    id: button.textContent,
    deformed: vertices,
    outline: { positions, components: findComponents(positions, vertices), hasFaces: data.hasCorrespondence },
    distances: Float32Array.from(decodeArray(distances, Uint8Array), (level) => maxDistance * (level / 255) ** 2),
  };
  table.querySelector("[aria-current]")?.removeAttribute("aria-current");
  button.closest("tr").ariaCurrent = true;
  drawSubject();
  if (isFirst) view.applyCamera(Math.max(0, data.cameras.findIndex(({ component }) => component === null)));
  view.fitBounds();
  view.clearPick();
  view.render();
  getElement("subject-viewer").querySelector(".stage").scrollIntoView({ block: "nearest" });
}

for (const heading of headings) heading.addEventListener("click", () => sortRows(heading));
table.tBodies[0].addEventListener("click", ({ target }) => {
  const button = target.closest("tr")?.querySelector("button");
  if (button) selectSubject(button);
});
getElement("subject-visibility").addEventListener("change", () => { if (view.isSupported) { drawSubject(); view.render(); } });
