// A WebGL view of a mesh, with its camera controls, picking and legend. The elements that it needs
// are in surface_view.html. Changes only update vertex buffers, which keeps a cortex interactive.
const ROTATION_STEP_DEGREES = 15, PAN_STEP = 0.1, ZOOM_STEP = 1.25, MIN_ZOOM = 0.3, MAX_ZOOM = 50;
const TAP_TOLERANCE_PIXELS = 4;

const VERTEX_SHADER = `#version 300 es
  uniform mat3 rotation; uniform vec3 center, scale; uniform float depthOffset, pointSize;
  in vec3 position, normal, color; out vec3 viewNormal, vertexColor;
  void main() {
    gl_Position = vec4((rotation * (position - center) + vec3(0, 0, depthOffset)) * scale, 1);
    gl_PointSize = pointSize; viewNormal = rotation * normal; vertexColor = color;
  }`;
const FRAGMENT_SHADER = `#version 300 es
  precision highp float; uniform bool isOutline; in vec3 viewNormal, vertexColor; out vec4 pixel;
  void main() {
    float diffuse = dot(normalize(viewNormal), vec3(-0.25, 0.35, 0.9));
    float brightness = gl_FrontFacing ? 0.6 + 0.4 * max(diffuse, 0.0) : 0.5 + 0.35 * abs(diffuse);
    pixel = isOutline ? vec4(0.0, 0.27, 0.5, 1) : vec4(vertexColor * brightness, 1);
  }`;

function decodeArray(text, ArrayType) {
  const binary = atob(text), bytes = new Uint8Array(binary.length);
  for (let i = 0; i < bytes.length; i++) bytes[i] = binary.charCodeAt(i);
  return new ArrayType(bytes.buffer);
}

const decodeFaces = (text, vertexCount) => decodeArray(text, vertexCount > 2 ** 16 ? Uint32Array : Uint16Array);
const computeDot = (a, b) => a[0] * b[0] + a[1] * b[1] + a[2] * b[2];

// The counterpart of Python's `format_number`.
function formatNumber(value, unit = "", digits = 3) {
  const [mantissa, exponent] = value.toExponential(digits - 1).split("e").map(Number);
  const power = [...String(exponent)].map((character) => "⁰¹²³⁴⁵⁶⁷⁸⁹"[character] ?? "⁻").join("");
  const text = exponent < -4 || exponent > 5 ? `${mantissa}×10${power}` : (value || 0).toLocaleString("en-US", { maximumSignificantDigits: digits });
  return `${text.replace("-", "−")} ${unit}`.trim();
}

function computeNormals(positions, faces) {
  const normals = new Float32Array(positions.length);
  for (let f = 0; f < faces.length; f += 3) {
    const a = 3 * faces[f], b = 3 * faces[f + 1], c = 3 * faces[f + 2];
    for (let k = 0; k < 3; k++) {
      const i = (k + 1) % 3, j = (k + 2) % 3;
      const cross = (positions[b + i] - positions[a + i]) * (positions[c + j] - positions[a + j]) - (positions[b + j] - positions[a + j]) * (positions[c + i] - positions[a + i]);
      normals[a + k] += cross; normals[b + k] += cross; normals[c + k] += cross;
    }
  }
  return normals;
}

// Return the center and radius of a sphere around the points of one `component`, or of all for null.
function computeBounds(positions, components, component) {
  const low = Array(3).fill(Infinity), high = Array(3).fill(-Infinity);
  const points = [...components.keys()].filter((i) => component === null || components[i] === component);
  for (const i of points) {
    for (let k = 0; k < 3; k++) {
      low[k] = Math.min(low[k], positions[3 * i + k]);
      high[k] = Math.max(high[k], positions[3 * i + k]);
    }
  }
  const center = low.map((value, k) => (value + high[k]) / 2), [x, y, z] = center;
  const computeDistance = (i) => Math.hypot(positions[3 * i] - x, positions[3 * i + 1] - y, positions[3 * i + 2] - z);
  return { center, radius: points.reduce((maximum, i) => Math.max(maximum, computeDistance(i)), 0) || 1 };
}

class SurfaceView {
  #root; #scene; #callbacks; #canvas; #gl; #program; #buffers = {};
  #positions; #faces; #visibleFaces; #outline = null; #outlineCount = 0;
  #camera; #rotation; #center; #radius; #zoom = 1; #isMoved = false;
  #pickedVertex = null; #pointers = new Map(); #dragDistance = 0;

  // `scene` is the result of `describe_view`. The `callbacks` are `getBounds(component)`,
  // `describeVertex(index)` and, optionally, `describeState()`, which is printed with the view.
  constructor(root, scene, callbacks) {
    this.#root = root; this.#scene = scene; this.#callbacks = callbacks;
    this.components = decodeArray(scene.components, Uint16Array);
    this.#canvas = Object.assign(document.createElement("canvas"), { tabIndex: 0, role: "application", ariaLabel: "Rotatable surface" });
    this.#gl = this.#canvas.getContext("webgl2", { preserveDrawingBuffer: true });
    this.isSupported = this.#gl !== null;
    this.#select(".no-webgl").hidden = this.isSupported;
    this.#select(".stage").hidden = !this.isSupported;
    if (!this.isSupported) return;
    this.#select(".stage").prepend(this.#canvas);
    this.#createProgram();
    this.#addListeners();
  }

  #select(selector) { return this.#root.querySelector(selector); }

  #createProgram() {
    const gl = this.#gl, program = (this.#program = gl.createProgram());
    for (const [shaderType, source] of [[gl.VERTEX_SHADER, VERTEX_SHADER], [gl.FRAGMENT_SHADER, FRAGMENT_SHADER]]) {
      const shader = gl.createShader(shaderType);
      gl.shaderSource(shader, source);
      gl.compileShader(shader);
      gl.attachShader(program, shader);
    }
    gl.linkProgram(program);
    gl.useProgram(program);
    gl.enable(gl.DEPTH_TEST);
  }

  #bindBuffer(name, target, data) {
    this.#gl.bindBuffer(target, (this.#buffers[name] ??= this.#gl.createBuffer()));
    if (data) this.#gl.bufferData(target, data, this.#gl.DYNAMIC_DRAW);
  }

  #bindAttribute(attribute, bufferName) {
    const gl = this.#gl, location = gl.getAttribLocation(this.#program, attribute);
    this.#bindBuffer(bufferName, gl.ARRAY_BUFFER);
    gl.enableVertexAttribArray(location);
    gl.vertexAttribPointer(location, 3, gl.FLOAT, false, 0, 0);
  }

  // `outline` is drawn over the surface: its `positions` as a wireframe of `faces` if `hasFaces`,
  // and otherwise as points, which have `components` of their own.
  setGeometry(positions, faces, outline = null) {
    const hasNewTopology = faces !== this.#faces || outline !== this.#outline, target = this.#gl.ARRAY_BUFFER;
    this.#positions = positions; this.#faces = faces; this.#outline = outline;
    this.#bindBuffer("position", target, positions);
    this.#bindBuffer("normal", target, computeNormals(positions, faces));
    if (outline) this.#bindBuffer("outline", target, outline.positions);
    if (hasNewTopology) this.#updateIndices();
  }

  // Color the surface by `values`, and describe the colors in the legend.
  setValues(values, { limits: [low, high], colormap, unit = "", limitLabels = ["", ""], highlightMask = null, fadedLabel = "" }) {
    const { fadedOpacity, missingColor } = this.#scene, table = decodeArray(this.#scene.colormaps[colormap], Uint8Array);
    const colors = new Float32Array(3 * values.length), fadeColor = (channel) => 247 + fadedOpacity * (channel - 247);
    let minimum = Infinity, maximum = -Infinity, hasMissing = false, hasFaded = false;
    values.forEach((value, i) => {
      if (Number.isNaN(value)) {
        hasMissing = true;
        for (let k = 0; k < 3; k++) colors[3 * i + k] = missingColor[k] / 255;
        return;
      }
      const offset = 3 * Math.round(255 * Math.min(1, Math.max(0, (value - low) / (high - low || 1))));
      const isFaded = highlightMask !== null && !(highlightMask[i >> 3] & (128 >> (i & 7)));
      for (let k = 0; k < 3; k++) colors[3 * i + k] = (isFaded ? fadeColor(table[offset + k]) : table[offset + k]) / 255;
      minimum = Math.min(minimum, value); maximum = Math.max(maximum, value); hasFaded ||= isFaded;
    });
    this.#bindBuffer("color", this.#gl.ARRAY_BUFFER, colors);

    const formatColor = (index, transform = Number) => `rgb(${Array.from(table.subarray(3 * index, 3 * index + 3), transform).join()})`;
    const formatGradient = (transform) => `linear-gradient(to right, ${Array.from({ length: 16 }, (_, i) => formatColor(17 * i, transform)).join()})`;
    this.#select(".color-bar").style.background = formatGradient();
    this.#select(".low").textContent = `${formatNumber(low, unit)}\n${limitLabels[0]}`;
    this.#select(".high").textContent = `${formatNumber(high, unit)}\n${limitLabels[1]}`;
    const isClipped = (excess) => excess > 1e-3 * (high - low);
    const entries = [
      isClipped(low - minimum) && [formatColor(0), `clipped, down to ${formatNumber(minimum, unit)}`],
      isClipped(maximum - high) && [formatColor(255), `clipped, up to ${formatNumber(maximum, unit)}`],
      hasFaded && [formatGradient(fadeColor), `faded: ${fadedLabel}`],
      hasMissing && [`rgb(${missingColor.join()})`, "masked or missing"],
    ];
    this.#select(".swatches").replaceChildren(...entries.filter(Boolean).map(([background, label]) => {
      const entry = document.createElement("span"), swatch = document.createElement("i");
      swatch.style.background = background;
      entry.append(swatch, label);
      return entry;
    }));
  }

  // The index of the component that is shown, or null for all.
  get #component() {
    const index = this.#select(".component").selectedIndex;
    return index ? index - 1 : null;
  }

  #updateIndices() {
    const target = this.#gl.ELEMENT_ARRAY_BUFFER, component = this.#component;
    const selectVisible = (indices, components) => (component === null ? indices : indices.filter((i) => components[i] === component));
    this.#visibleFaces = selectVisible(Uint32Array.from(this.#faces), this.components);
    this.#bindBuffer("faces", target, this.#visibleFaces);
    if (!this.#outline) return;
    const corners = [...this.#visibleFaces], getNextCorner = (i) => corners[i % 3 === 2 ? i - 2 : i + 1];
    const indices = Uint32Array.from(this.#outline.hasFaces
      ? corners.flatMap((vertex, i) => [vertex, getNextCorner(i)])
      : selectVisible([...this.components.keys()], this.#outline.components));
    this.#outlineCount = indices.length;
    this.#bindBuffer("outlineIndices", target, indices);
  }

  fitBounds() {
    ({ center: this.#center, radius: this.#radius } = this.#callbacks.getBounds(this.#component));
    this.#zoom = 1;
  }

  applyCamera(index) {
    const { rotation, component } = (this.#camera = this.#scene.cameras[index]);
    this.#rotation = rotation; this.#isMoved = false; this.#pickedVertex = null;
    this.#select(".component").value = component ?? "";
    this.#updateIndices();
    this.fitBounds();
  }

  clearPick() { this.#pickedVertex = null; }

  // CSS pixels per unit of length.
  get #pixelScale() { return (this.#zoom * Math.min(this.#canvas.clientWidth, this.#canvas.clientHeight)) / this.#radius / 2.1; }

  #rotate(dx, dy) {
    if (!dx && !dy) return;
    const matrix = new DOMMatrix().rotateAxisAngle(dy, dx, 0, Math.hypot(dx, dy)).toFloat64Array();
    this.#rotation = [0, 1, 2].map((i) => [0, 1, 2].map((j) => this.#rotation.reduce((sum, row, k) => sum + matrix[4 * k + i] * row[j], 0)));
    this.#isMoved = true;
  }

  #pan(dx, dy) {
    const [right, up] = this.#rotation, scale = this.#pixelScale;
    this.#center = this.#center.map((value, k) => value - (dx * right[k] - dy * up[k]) / scale);
  }

  // The point at the pixel offset (x, y) from the canvas's center does not move.
  #zoomAt(factor, x = 0, y = 0) {
    this.#pan(-x, -y);
    this.#zoom = Math.min(MAX_ZOOM, Math.max(MIN_ZOOM, this.#zoom * factor));
    this.#pan(x, y);
  }

  // Write the pixel offset from the canvas's center and the depth of a vertex into `output`.
  #project(vertex, scale, output, offset = 0) {
    const p = this.#positions, c = this.#center, x = p[3 * vertex] - c[0], y = p[3 * vertex + 1] - c[1], z = p[3 * vertex + 2] - c[2];
    for (let k = 0; k < 3; k++) {
      const row = this.#rotation[k];
      output[offset + k] = (k === 1 ? -scale : scale) * (row[0] * x + row[1] * y + row[2] * z);
    }
    return output;
  }

  // Pick the nearest corner of the frontmost face at the pixel offset (x, y).
  #pick(x, y) {
    const p = new Float32Array(this.#positions.length), faces = this.#visibleFaces, scale = this.#pixelScale;
    for (let i = 0; i < p.length / 3; i++) this.#project(i, scale, p, 3 * i);
    let nearestDepth = -Infinity;
    this.#pickedVertex = null;
    for (let f = 0; f < faces.length; f += 3) {
      const a = 3 * faces[f], b = 3 * faces[f + 1], c = 3 * faces[f + 2];
      const area = (p[b] - p[a]) * (p[c + 1] - p[a + 1]) - (p[b + 1] - p[a + 1]) * (p[c] - p[a]);
      const u = ((p[b] - x) * (p[c + 1] - y) - (p[b + 1] - y) * (p[c] - x)) / area;
      const v = ((p[c] - x) * (p[a + 1] - y) - (p[c + 1] - y) * (p[a] - x)) / area;
      const w = 1 - u - v, depth = u * p[a + 2] + v * p[b + 2] + w * p[c + 2];
      if (Math.min(u, v, w) > -1e-6 && depth > nearestDepth) {
        nearestDepth = depth;
        this.#pickedVertex = faces[f + [u, v, w].indexOf(Math.max(u, v, w))];
      }
    }
  }

  #updateAnnotations() {
    const vertex = this.#pickedVertex, marker = this.#select(".marker"), readout = this.#select(".readout");
    marker.hidden = vertex === null;
    if (vertex !== null) marker.style.translate = this.#project(vertex, this.#pixelScale, []).slice(0, 2).map((offset) => `${offset}px`).join(" ");
    readout.textContent = vertex === null ? "" : this.#callbacks.describeVertex(vertex);

    // The marks are hidden while the left-right axis points mostly at the camera.
    const axis = this.#scene.rightDirection ?? [0, 0, 0], [x, y] = this.#rotation.map((row) => computeDot(row, axis));
    for (const [selector, sign] of [[".left-mark", -1], [".right-mark", 1]]) {
      const mark = this.#select(selector), scale = (sign * 46) / Math.max(Math.abs(x), Math.abs(y), 1e-9);
      mark.hidden = Math.hypot(x, y) < 0.5;
      Object.assign(mark.style, { left: `calc(50% + ${x * scale}cqmin)`, top: `calc(50% - ${y * scale}cqmin)` });
    }

    const menu = this.#select(".component"), isSameComponent = this.#component === this.#camera.component;
    const isStandard = !this.#isMoved && isSameComponent, name = this.#camera.name.replace("\n", " ");
    [...this.#select(".cameras").children].forEach((button, i) => { button.ariaPressed = isStandard && this.#scene.cameras[i] === this.#camera; });
    const parts = [isStandard ? name : "custom", !isStandard && menu.value && `${menu.selectedOptions[0].text} only`, this.#zoom !== 1 && `zoom ${formatNumber(this.#zoom, "", 2)}×`];
    this.#select(".state").textContent = `View: ${parts.filter(Boolean).join(", ")}. ${this.#callbacks.describeState?.() ?? ""}`.trim();
  }

  render() {
    const gl = this.#gl, canvas = this.#canvas, getUniform = (name) => gl.getUniformLocation(this.#program, name);
    const width = Math.round(canvas.clientWidth * devicePixelRatio), height = Math.round(canvas.clientHeight * devicePixelRatio);
    if (!width || !height || !this.#camera) return;
    if (canvas.width !== width || canvas.height !== height) Object.assign(canvas, { width, height });
    gl.viewport(0, 0, width, height);
    gl.uniformMatrix3fv(getUniform("rotation"), true, this.#rotation.flat());
    gl.uniform3fv(getUniform("center"), this.#center);
    gl.uniform3f(getUniform("scale"), (2 * this.#pixelScale) / canvas.clientWidth, (2 * this.#pixelScale) / canvas.clientHeight, -0.05 / this.#radius);
    gl.uniform1f(getUniform("pointSize"), 3 * devicePixelRatio);
    gl.clear(gl.COLOR_BUFFER_BIT | gl.DEPTH_BUFFER_BIT);
    for (const name of ["normal", "color"]) this.#bindAttribute(name, name);
    const drawElements = (mode, positionBuffer, indexBuffer, count, isOutline) => {
      this.#bindAttribute("position", positionBuffer);
      this.#bindBuffer(indexBuffer, gl.ELEMENT_ARRAY_BUFFER);
      gl.uniform1i(getUniform("isOutline"), isOutline);
      gl.uniform1f(getUniform("depthOffset"), isOutline * 0.06 * this.#radius); // An outline just under the surface stays visible.
      gl.drawElements(mode, count, gl.UNSIGNED_INT, 0);
    };
    drawElements(gl.TRIANGLES, "position", "faces", this.#visibleFaces.length, 0);
    if (this.#outline) drawElements(this.#outline.hasFaces ? gl.LINES : gl.POINTS, "outline", "outlineIndices", this.#outlineCount, 1);
    this.#updateAnnotations();
  }

  #getOffset({ clientX, clientY }) {
    const box = this.#canvas.getBoundingClientRect();
    return [clientX - box.left - box.width / 2, clientY - box.top - box.height / 2];
  }

  #handlePointerMove(event) {
    const previous = this.#pointers.get(event.pointerId), [x, y] = this.#getOffset(event);
    if (!previous) {
      this.#pick(x, y);
      return this.#updateAnnotations();
    }
    const dx = x - previous[0], dy = y - previous[1], other = [...this.#pointers.values()].find((point) => point !== previous);
    this.#pointers.set(event.pointerId, [x, y]);
    this.#dragDistance += Math.hypot(dx, dy);
    if (this.#dragDistance <= TAP_TOLERANCE_PIXELS) return;
    if (other) {
      const factor = Math.hypot(x - other[0], y - other[1]) / Math.hypot(previous[0] - other[0], previous[1] - other[1]);
      this.#pan(dx / 2, dy / 2);
      if (Number.isFinite(factor) && factor > 0) this.#zoomAt(factor, (x + other[0]) / 2, (y + other[1]) / 2);
    } else if (event.shiftKey || event.buttons > 1) this.#pan(dx, dy);
    else this.#rotate(dx / 2, dy / 2);
    this.clearPick();
    this.render();
  }

  // Return whether `key` has an action.
  #handleKey(key, isShiftDown = false) {
    const step = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] }[key];
    const factor = { "+": ZOOM_STEP, "=": ZOOM_STEP, "-": 1 / ZOOM_STEP }[key];
    if (step && isShiftDown) this.#pan(...step.map((sign) => sign * PAN_STEP * this.#canvas.clientHeight));
    else if (step) this.#rotate(...step.map((sign) => sign * ROTATION_STEP_DEGREES));
    else if (factor) this.#zoomAt(factor);
    else if (key === "0") this.applyCamera(this.#scene.cameras.indexOf(this.#camera));
    else if (this.#scene.cameras[key - 1]) this.applyCamera(key - 1);
    else if (key !== "Enter") return false;
    this.#pick(0, 0);
    this.render();
    return true;
  }

  #addListeners() {
    const canvas = this.#canvas;
    const addRenderListener = (target, name, update) => target.addEventListener(name, () => { update(); this.render(); });
    [...this.#select(".cameras").children].forEach((button, i) => addRenderListener(button, "click", () => this.applyCamera(i)));
    for (const button of this.#root.querySelectorAll("[data-key]")) button.addEventListener("click", () => this.#handleKey(button.dataset.key));
    addRenderListener(this.#select(".component"), "change", () => { this.#updateIndices(); this.fitBounds(); this.clearPick(); });
    new ResizeObserver(() => this.render()).observe(canvas);
    canvas.addEventListener("pointerdown", (event) => {
      canvas.setPointerCapture(event.pointerId);
      this.#pointers.set(event.pointerId, this.#getOffset(event));
      this.#dragDistance = this.#pointers.size > 1 ? Infinity : 0;
    });
    canvas.addEventListener("pointermove", (event) => this.#handlePointerMove(event));
    canvas.addEventListener("pointercancel", (event) => this.#pointers.delete(event.pointerId));
    canvas.addEventListener("pointerup", (event) => {
      this.#pointers.delete(event.pointerId);
      if (this.#dragDistance <= TAP_TOLERANCE_PIXELS) this.#handlePointerMove(event);
    });
    canvas.addEventListener("contextmenu", (event) => event.preventDefault());
    canvas.addEventListener("keydown", (event) => {
      if (!event.ctrlKey && !event.metaKey && !event.altKey && this.#handleKey(event.key, event.shiftKey)) event.preventDefault();
    });
    // A vertical swipe of one finger scrolls the page, and so does a wheel event without Ctrl.
    // A touchpad pinch is a wheel event with Ctrl.
    canvas.addEventListener("touchmove", (event) => event.touches.length > 1 && event.cancelable && event.preventDefault(), { passive: false });
    canvas.addEventListener("wheel", (event) => {
      if (!event.ctrlKey && !event.metaKey) return;
      event.preventDefault();
      this.#zoomAt(ZOOM_STEP ** -Math.min(1, Math.max(-1, event.deltaY / (event.deltaMode ? 1 : 25))), ...this.#getOffset(event));
      this.render();
    }, { passive: false });
  }
}
