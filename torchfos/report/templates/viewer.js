// Shows the scene from interactive_viewer.py in a `SurfaceView`.
const getElement = (id) => document.getElementById(id);
const scene = JSON.parse(getElement("scene").textContent), decodedArrays = new Map();

function getArray(index, ArrayType = Float32Array) {
  if (index === null) return null;
  const key = `${index} ${ArrayType.name}`;
  if (!decodedArrays.has(key)) decodedArrays.set(key, decodeArray(scene.arrays[index], ArrayType));
  return decodedArrays.get(key);
}

const meanVertices = getArray(scene.vertices), faces = decodeFaces(scene.faces, meanVertices.length / 3);
const overlays = scene.blocks.flatMap((block) => block.overlays.map((overlay) => ({ ...overlay, slider: block.slider })));
const menu = getElement("overlay"), getOverlay = () => overlays[menu.selectedIndex];
const getSliderValue = (id) => Number(getElement(id)?.value ?? 0);
const followsSlider = (overlay, id) => overlay.slope !== null && overlay.slider === id;
const formatSteps = (value) => `${value.toFixed(1).replace("-", "−")} steps`;
const movedSliders = new Set();
let values, isOverlayChosen = false;

// Two significant digits, or more if rounding would cross the significance level.
function formatPValue(value) {
  const isSignificant = (p) => Math.fround(p) < Math.fround(scene.significanceLevel);
  const digits = [2, 3, 4, 5, 6].find((count) => isSignificant(Number(value.toPrecision(count))) === isSignificant(value));
  return formatNumber(value, "", digits ?? 7);
}

// Vertices are numbered from 0 within their part, as in the exported files.
function describeVertex(vertex) {
  const overlay = getOverlay(), pValue = getArray(overlay.pValues)?.[vertex];
  const [part, start] = scene.partStarts.findLast(([, first]) => first <= vertex);
  const region = scene.regionNames[getArray(scene.regions, Int32Array)?.[vertex]];
  return [
    Number.isNaN(values[vertex]) ? "masked or missing" : formatNumber(values[vertex], overlay.unit),
    pValue >= 0 && `${overlay.pValueLabel} = ${formatPValue(pValue)}`,
    /^\d+$/.test(region) ? `region ${region}` : region,
    `vertex ${vertex - start}${scene.partStarts.length > 1 ? ` of ${part}` : ""}`,
  ].filter(Boolean).join(" · ");
}

function describeState() {
  const gain = getElement("gain").value;
  const states = scene.sliders.filter(({ id, endpoints }) => getSliderValue(id) && (endpoints !== null || followsSlider(getOverlay(), id))).map(({ id, label, endpoints }) => {
    const value = getSliderValue(id), exaggeration = endpoints !== null && gain > 1 ? `, exaggerated ${gain}×` : "";
    return `${label}: ${formatSteps(value)} (${scene.sliderLabels[Number(value > 0)]})${exaggeration}.`;
  });
  return states.join(" ") || (scene.sliders.length ? "The mean surface." : "");
}

function getBounds(component) {
  const { center, radius } = computeBounds(meanVertices, view.components, component);
  return { center, radius: radius * (scene.sliders.some(({ endpoints }) => endpoints !== null) ? 1.05 : 1) };
}

const view = new SurfaceView(getElement("viewer"), scene, { getBounds, describeVertex, describeState });

// Interpolate the vertices quadratically between the mean and both endpoints of the geodesic.
function updateGeometry() {
  const positions = meanVertices.slice(), gain = Number(getElement("gain").value);
  for (const slider of scene.sliders) {
    const t = getSliderValue(slider.id) / scene.sliderExtent, endpoints = t && getArray(slider.endpoints);
    if (endpoints) meanVertices.forEach((meanValue, i) => {
      const negative = endpoints[i], positive = endpoints[meanVertices.length + i];
      positions[i] += (gain * t * (positive - negative + t * (positive + negative - 2 * meanValue))) / 2;
    });
  }
  view.setGeometry(positions, faces);
}

function updateColors() {
  const overlay = getOverlay(), slope = getArray(overlay.slope), t = getSliderValue(overlay.slider);
  values = slope ? getArray(overlay.values).map((value, i) => value + t * slope[i]) : getArray(overlay.values);
  view.setValues(values, { ...overlay, highlightMask: getArray(overlay.highlightMask, Uint8Array) });
  getElement("caption").textContent = menu.value + (overlay.caption && ` (${overlay.caption})`);
  for (const output of document.querySelectorAll("#viewer output")) output.value = formatSteps(getSliderValue(output.htmlFor.value));
}

// A slider that the user has not moved is at its maximum if the overlay follows it, and otherwise at 0.
function showOverlay() {
  for (const { id } of scene.sliders) {
    if (!movedSliders.has(id)) getElement(id).value = followsSlider(getOverlay(), id) ? scene.sliderExtent : 0;
  }
  getElement("slider-note").textContent = "";
  updateGeometry();
  updateColors();
  view.applyCamera(getOverlay().camera);
  view.render();
}

// A slider never moves the camera. It selects its own overlay only until the user has chosen one.
function applySlider({ id, endpoints }) {
  const isShape = endpoints !== null, needsOverlay = () => !followsSlider(getOverlay(), id) && (!isShape || getOverlay().slope !== null);
  const index = overlays.findIndex((overlay) => followsSlider(overlay, id));
  movedSliders.add(id);
  if (!isOverlayChosen && needsOverlay() && index >= 0) menu.selectedIndex = index;
  getElement("slider-note").textContent = needsOverlay() && !isShape ? `The chosen map does not follow this slider; “${menu.options[index].text}” does.` : "";
  if (isShape) updateGeometry();
  updateColors();
  view.render();
}

if (view.isSupported) {
  for (const slider of scene.sliders) getElement(slider.id).addEventListener("input", () => applySlider(slider));
  getElement("gain").addEventListener("change", () => { updateGeometry(); view.render(); });
  menu.addEventListener("change", () => { isOverlayChosen = true; showOverlay(); });
  showOverlay();
}
