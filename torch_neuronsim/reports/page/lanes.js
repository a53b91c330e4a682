// Draws named tracks on a canvas that zooms and pans. Times are picoseconds, and a slice is { name, colour, lines }.
// It may have `labels`, the longest first.

const GUTTER = 172, AXIS = 22, LANE = 25, PADDING = 3;
const LEAST_SLICE_PIXELS = 4, LEAST_SPAN = 20_000, TICK_PIXELS = 110;
const UNITS = [["s", 1e12], ["ms", 1e9], ["µs", 1e6], ["ns", 1e3]];

const palette = new Map();
const tooltip = document.getElementById("tooltip");

// With a `step`, it has the digits that tell two times that far apart.
function duration(time, step = time / 100) {
  const [unit, scale] = UNITS.find(([, scale]) => time >= scale) ?? UNITS.at(-1);
  const decimals = time ? Math.ceil(-Math.log10(step / scale) - 1e-9) : 0;
  return `${(time / scale).toFixed(Math.min(12, Math.max(0, decimals)))} ${unit}`;
}

class Lanes {
  constructor(section, lanes) {
    this.section = section;
    this.lanes = lanes.filter(({ track }) => track.end);
    this.canvas = section.querySelector("canvas");
    this.canvas.style.height = `${AXIS + LANE * this.lanes.length}px`;
    this.total = Math.max(LEAST_SPAN, ...this.lanes.map(({ track }) => track.end));
    this.listen();
    this.show(0, this.total);
  }

  get width() {
    return Math.max(1, this.canvas.clientWidth - GUTTER);
  }

  timeAt(x) {
    return this.from + (x - GUTTER) * this.span / this.width;
  }

  show(from, span) {
    this.span = span;
    this.from = Math.max(0, Math.min(from, this.total - span));
    this.frame ??= requestAnimationFrame(() => {
      this.frame = null;
      this.draw();
    });
  }

  zoom(factor, around = this.from + this.span / 2) {
    const span = Math.min(this.total, Math.max(LEAST_SPAN, this.span / factor));
    this.show(around - (around - this.from) * span / this.span, span);
  }

  pan(pixels) {
    this.show(this.from + pixels * this.span / this.width, this.span);
  }

  listen() {
    const { canvas } = this;
    const keys = {
      "+": () => this.zoom(2),
      "=": () => this.zoom(2),
      "-": () => this.zoom(0.5),
      0: () => this.zoom(0),
      ArrowLeft: () => this.pan(-this.width / 8),
      ArrowRight: () => this.pan(this.width / 8),
    };
    for (const button of this.section.querySelectorAll("button")) button.onclick = keys[button.dataset.key];
    canvas.onkeydown = (event) => keys[event.key]?.();
    canvas.ondblclick = (event) => this.zoom(event.shiftKey ? 0.25 : 4, this.timeAt(event.offsetX));
    canvas.onwheel = (event) => {
      // A plain wheel still scrolls the page. A pinch arrives with Ctrl.
      if (event.ctrlKey || event.metaKey) this.zoom(2 ** (-event.deltaY / 150), this.timeAt(event.offsetX));
      else if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) this.pan(event.deltaX);
      else return;
      event.preventDefault();
    };
    canvas.onpointerdown = (event) => canvas.setPointerCapture(event.pointerId);
    canvas.onpointermove = (event) => (event.buttons ? this.pan(-event.movementX) : this.explain(event));
    canvas.onpointerleave = () => (tooltip.hidden = true);
    new ResizeObserver(() => this.pan(0)).observe(canvas);
    matchMedia("(prefers-color-scheme: dark)").onchange = () => {
      palette.clear();
      this.pan(0);
    };
  }

  explain({ offsetX, offsetY, clientX, clientY }) {
    const lane = offsetX >= GUTTER && this.lanes[Math.floor((offsetY - AXIS) / LANE)];
    const found = lane?.track?.latest(this.timeAt(offsetX + 1));
    tooltip.hidden = !found || found.end < this.timeAt(offsetX - 1);
    if (tooltip.hidden) return;
    const { slice, note, start, end } = found;
    const when = `${duration(end - start)}, from ${duration(start, this.span / this.width)}`;
    const origin = note ? [`in ${note.name}`, ...note.lines] : [];
    tooltip.textContent = [slice.name, when, ...slice.lines, ...origin].filter(Boolean).join("\n");
    tooltip.style.left = `${Math.max(0, Math.min(clientX + 14, innerWidth - 540))}px`;
    tooltip.style.top = `${Math.min(clientY + 16, innerHeight - tooltip.offsetHeight)}px`;
  }

  draw() {
    const { canvas, from, span } = this;
    canvas.width = canvas.clientWidth * devicePixelRatio;
    canvas.height = canvas.clientHeight * devicePixelRatio;
    const pen = canvas.getContext("2d");
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.font = "12px system-ui, sans-serif";
    pen.textBaseline = "middle";
    this.lanes.forEach((lane, n) => this.drawLane(pen, lane, AXIS + n * LANE));
    this.drawAxis(pen);
    const step = span / 100;
    this.section.querySelector("output").value = `${duration(from, step)} to ${duration(from + span, step)}`;
  }

  drawAxis(pen) {
    const least = this.span * TICK_PIXELS / this.width;
    const decade = 10 ** Math.floor(Math.log10(least));
    const step = decade * [1, 2, 5, 10].find((factor) => factor * decade >= least);
    pen.fillStyle = paint("quiet");
    for (let tick = Math.ceil(this.from / step); tick * step < this.from + this.span; tick++) {
      const x = GUTTER + Math.round((tick * step - this.from) * this.width / this.span);
      const label = duration(tick * step, step);
      pen.fillRect(x, 6, 1, AXIS - 6);
      if (x + pen.measureText(label).width + 5 < GUTTER + this.width) pen.fillText(label, x + 5, 11);
    }
  }

  // A slice that is wide enough is drawn as itself. Elsewhere a column is as tall as the lane is busy.
  drawLane(pen, { name, track }, y) {
    const [top, height, middle] = [y + PADDING, LANE - PADDING, y + (LANE + PADDING) / 2];
    const [right, pixel] = [GUTTER + this.width, this.span / this.width];
    const busy = (from, to) => (track.busyUntil(to) - track.busyUntil(from)) / (to - from);
    pen.fillStyle = paint("ink");
    pen.fillText(name, 0, middle, GUTTER - 48);
    pen.fillStyle = paint("quiet");
    const use = `${Math.round(100 * busy(this.from, this.from + this.span))}%`;
    pen.fillText(use, GUTTER - 8 - pen.measureText(use).width, middle);
    pen.fillStyle = paint("wash");
    pen.fillRect(GUTTER, top, this.width, height);
    for (let x = GUTTER; x < right; x++) {
      const time = this.timeAt(x);
      const found = track.latest(time + pixel);
      if (!found || found.end <= time) continue;
      pen.fillStyle = paint(found.slice.colour);
      if (found.end - found.start < LEAST_SLICE_PIXELS * pixel) {
        const tall = Math.max(1, height * busy(time, time + pixel));
        pen.fillRect(x, top + height - tall, 1, tall);
        continue;
      }
      const wide = Math.min(right - x, Math.floor((found.end - time) / pixel));
      if (!wide) continue;
      pen.fillRect(x, top, wide - 0.6, height);
      pen.fillStyle = "#fff";
      const label = labelOf(found.slice, (text) => pen.measureText(text).width < wide - 6);
      if (label) pen.fillText(label, x + 4, middle);
      x += wide - 1;
    }
  }
}

function labelOf({ name, labels = [name] }, fits) {
  if (!fits("M")) return undefined;
  return [...labels, ...[24, 18, 13, 9, 6].map((length) => `${name.slice(0, length)}…`)].find(fits);
}

// Colours come from the style sheet, by way of an element that wears each in turn.
function paint(name) {
  if (!palette.has(name)) {
    const sample = document.body.appendChild(document.createElement("i"));
    sample.dataset.colour = name;
    sample.style.color = `var(--${name}, var(--colour))`;
    palette.set(name, getComputedStyle(sample).color);
    sample.remove();
  }
  return palette.get(name);
}
