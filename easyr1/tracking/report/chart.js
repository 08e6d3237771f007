// A line chart. Each series is {label, paint, dashed, points}.

const PLOT = { width: 400, height: 210, left: 50, right: 388, top: 10, bottom: 186 };

// Round values that cover the range.
function ticks(low, high, leastGap = 0) {
  const rough = Math.max((high - low) / 5, leastGap);
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * [1, 2, 5, 10].find((multiple) => multiple * power >= rough * 0.999);
  const first = Math.floor(low / gap + 1e-9);
  return Array.from({ length: Math.ceil(high / gap - 1e-9) - first + 1 }, (_, index) => (first + index) * gap);
}

function extent(values) {
  return values.reduce(([low, high], value) => [Math.min(low, value), Math.max(high, value)], [Infinity, -Infinity]);
}

// An exponential moving average, corrected so that it starts at the first value.
function smoothed(points, weight) {
  let sum = 0;
  let mass = 0;
  return points.map(([step, value]) => {
    sum = sum * weight + value;
    mass = mass * weight + 1;
    return [step, sum / mass];
  });
}

function axes(series) {
  const all = series.flatMap((line) => line.points);
  let [first, last] = extent(all.map(([step]) => step));
  if (first === last) [first, last] = [Math.max(first - 1, 0), last + 1];
  const [low, high] = extent(all.map(([, value]) => value));
  const margin = low === high ? Math.abs(low) / 10 || 1 : 0;
  const levels = ticks(low && low - margin, high + margin);
  const x = (step) => PLOT.left + ((step - first) / (last - first)) * (PLOT.right - PLOT.left);
  const y = (value) => PLOT.bottom - ((value - levels[0]) / (levels.at(-1) - levels[0])) * (PLOT.bottom - PLOT.top);
  const steps = ticks(first, last, 1).filter((step) => step >= first && step <= last);
  const marks = [
    ...levels.map((level) => svg("line", { class: "grid", x1: PLOT.left, x2: PLOT.right, y1: y(level), y2: y(level) })),
    ...levels.map((level) => svg("text", { class: "level", x: PLOT.left - 6, y: y(level) + 4 }, number(level, 5))),
    ...steps.map((step) => svg("text", { class: "step", x: x(step), y: PLOT.bottom + 17 }, String(step))),
  ];
  return { x, y, marks };
}

function drawLine(line, x, y, smoothing) {
  const path = (points, kind) =>
    svg("polyline", { class: kind, points: points.map(([s, v]) => `${x(s).toFixed(1)},${y(v).toFixed(1)}`).join(" ") });
  const sparse = line.points.length <= 15;
  const dots = sparse ? line.points.map(([step, value]) => svg("circle", { cx: x(step), cy: y(value), r: 2.5 })) : [];
  const kind = line.dashed ? "curve dashed" : "curve";
  const paths =
    sparse || line.dashed || !smoothing
      ? [path(line.points, kind)]
      : [path(line.points, "raw"), path(smoothed(line.points, smoothing), kind)];
  return svg("g", { style: `color: ${line.paint}` }, paths, dots);
}

// The legend shows the last logged values, or those nearest the pointer.
function chart(title, series, smoothing) {
  const { x, y, marks } = axes(series);
  const cursor = svg("line", { class: "cursor", y1: PLOT.top, y2: PLOT.bottom, visibility: "hidden" });
  const legend = html("ul", { class: "legend" });
  const read = (position) => {
    const away = ([step]) => Math.abs(x(step) - position);
    const entries = series.map((line) => {
      const [step, value] = line.points.reduce((best, point) => (away(point) < away(best) ? point : best));
      const reading = [html("b", {}, number(value, 4)), html("small", {}, `step ${step}`)];
      return html("li", {}, swatch(line.paint, line.dashed), html("span", { class: "label" }, line.label), reading);
    });
    legend.replaceChildren(...entries);
  };
  const onpointermove = (event) => {
    const box = plot.getBoundingClientRect();
    const position = Math.min(Math.max(((event.clientX - box.left) / box.width) * PLOT.width, PLOT.left), PLOT.right);
    fill(cursor, { x1: position, x2: position, visibility: "visible" }, []);
    read(position);
  };
  const onpointerleave = () => {
    cursor.setAttribute("visibility", "hidden");
    read(PLOT.right);
  };
  const viewBox = `0 0 ${PLOT.width} ${PLOT.height}`;
  const lines = series.map((line) => drawLine(line, x, y, smoothing));
  const plot = svg("svg", { viewBox, role: "img", "aria-label": title, onpointermove, onpointerleave }, marks, lines, cursor);
  read(PLOT.right);
  return html("figure", { class: "card chart" }, html("figcaption", {}, title), plot, legend);
}
