// Whatever comes from a model is only ever set as text, and the picture is shown as an image.
const $ = (id) => document.getElementById(id);
const MOST_BYTES_SENT_UNASKED = 20e6;
const DEFAULT_SIZE = 32;

let model; // A File.
let described; // The File whose tensors are listed.
let shown; // The request and the reply on display.
let running = new AbortController();

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function fill(parent, children) {
  parent.replaceChildren();
  for (const child of children) parent.append(child);
}

function bytes(count) {
  const step = Math.min(Math.floor(Math.log10(Math.max(count, 1)) / 3), 4);
  return `${+(count / 1000 ** step).toPrecision(3)} ${["B", "kB", "MB", "GB", "TB"][step]}`;
}

const percent = (share) => `${+(100 * share).toPrecision(2)}%`;

// Talking to the service

async function post(route, file, options, signal) {
  const body = new FormData();
  body.append("fwdGraph", file);
  body.append("options", JSON.stringify(options));
  const headers = $("token").value ? { Authorization: `Bearer ${$("token").value.trim()}` } : {};
  const response = await fetch(route, { method: "POST", body, headers, signal });
  if (response.ok) return response.json();
  if (response.status === 401) {
    $("sign-in").hidden = false;
    $("token").focus();
    throw new Error($("token").value ? "That token is not the right one." : "This service needs its token.");
  }
  const problem = await response.json().catch(() => ({}));
  throw new Error(problem.detail ?? `The service answered ${response.status}.`);
}

/** Runs `work` in place of whatever was running, and shows what goes wrong. */
async function attempt(doing, work) {
  running.abort();
  const { signal } = (running = new AbortController());
  $("status").textContent = `${doing}…`;
  $("problem").hidden = true;
  try {
    await work(signal);
  } catch (error) {
    if (!signal.aborted) Object.assign($("problem"), { textContent: error.message, hidden: false });
  }
  if (!signal.aborted) $("status").textContent = "";
}

// Choosing

async function open(file) {
  [model, described] = [file, undefined];
  $("result").hidden = true;
  for (const id of ["summary", "required", "provided", "dims", "warnings"]) $(id).replaceChildren();
  await attempt("Reading", async (signal) => {
    showChoices(await post("inspect", file, {}, signal));
    described = file;
    await compileWith(signal);
  });
}

function openExample() {
  const [option] = $("example").selectedOptions;
  open(new File([option.dataset.model], option.value));
}

function openOwn(file) {
  if (!file) return;
  $("example").value = "";
  open(file);
}

function showChoices({ graphs, inputs, outputs, weights, dims, unsupported }) {
  const nodes = graphs.reduce((sum, graph) => sum + graph.nodes, 0);
  const lacking = [...new Set(unsupported.map((node) => node.op))].join(", ");
  $("summary").textContent = `${model.name}: ${nodes} nodes. ${lacking && `No gradient for ${lacking}.`}`;
  fill($("required"), [...inputs, ...weights].map(tick));
  fill($("provided"), outputs.map(tick));
  Object.assign($("filter"), { value: "", hidden: inputs.length + weights.length < 10 });
  fill($("dims"), dims.map((name) => {
    const size = element("input", { type: "number", min: 1, value: DEFAULT_SIZE, name });
    return element("label", { className: "row" }, element("span", { className: "name" }, name), size);
  }));
}

function tick(tensor) {
  const { name, type, differentiable, reason, modules = [], merged = [], split = [], looksConstant } = tensor;
  const checked = differentiable && !looksConstant;
  const box = element("input", { type: "checkbox", value: name, checked, disabled: !differentiable });
  const notes = [type, ...modules.filter((module) => !name.startsWith(module)).slice(0, 2), reason];
  const marks = [merged.length && "merged", split.length && "split", looksConstant && "constant?"];
  const text = element("span", {},
    element("span", { className: "name" }, name),
    ...notes.filter(Boolean).map((note) => element("span", { className: "faint" }, note)),
    ...marks.filter(Boolean).map((mark) => element("mark", {}, mark)));
  return element("label", {}, box, text);
}

function tickVisible(checked) {
  for (const box of $("required").querySelectorAll("label:not([hidden]) input:enabled")) box.checked = checked;
  changed();
}

function request() {
  const ticked = (id) => [...$(id).querySelectorAll(":checked")].map((box) => box.value);
  const sizes = [...$("dims").querySelectorAll("input")].filter((size) => size.value);
  return {
    gradsRequired: ticked("required"),
    gradsProvided: ticked("provided"),
    stitchStrategy: $("strategy").value,
    ...($("strategy").value === "Budgeted" && { budget: { [$("limit").value]: +$("amount").value } }),
    ...(sizes.length && { dims: Object.fromEntries(sizes.map((size) => [size.name, +size.value])) }),
  };
}

function changed() {
  $("budget").hidden = $("strategy").value !== "Budgeted";
  $("result").classList.add("stale");
  if (model.size <= MOST_BYTES_SENT_UNASKED) compile();
}

// Showing

const compile = () => (described ? attempt("Compiling", compileWith) : open(model));

async function compileWith(signal) {
  const options = request();
  $("result").classList.add("stale");
  $("warnings").replaceChildren();
  const reply = await post("autodiff", model, { ...options, include: ["svg", "curve"] }, signal);
  shown = { options, reply };
  fill($("warnings"), reply.warnings.map((warning) => element("li", {}, warning)));
  URL.revokeObjectURL($("picture").src);
  $("picture").src = URL.createObjectURL(new Blob([reply.svg], { type: "image/svg+xml" }));
  showInfo(reply.bwdGraphInfo);
  showCurve(reply.report);
  $("curl").textContent = curl(options);
  $("save-example").hidden = !$("example").value;
  Object.assign($("result"), { hidden: false, className: "" });
}

function showInfo({ bwdGraphId, expectedInputs, expectedOutputs }) {
  const rows = (side, connections) => connections.map(({ type, fwdId }, position) =>
    element("tr", { className: type }, ...[`${side} ${position}`, type, fwdId].map((text) => element("td", {}, text))));
  $("graph-id").textContent = bwdGraphId;
  fill($("connections"), [...rows("input", expectedInputs), ...rows("output", expectedOutputs)]);
}

function showCurve(report) {
  const [left, right, top, bottom] = [62, 440, 14, 132];
  // The other points are there for their peaks.
  const curve = report.curve.filter((point, at, all) => all.slice(0, at).every((p) => p.savedBytes > point.savedBytes));
  const most = (key) => Math.max(report[key], ...curve.map((point) => point[key]));
  const [mostFlops, mostBytes] = [most("extraFlops"), most("savedBytes")];
  const x = (point) => left + 12 + (right - left - 12) * (point.extraFlops / mostFlops || 0);
  const y = (point) => bottom - (bottom - top) * (point.savedBytes / mostBytes || 0);
  const describe = (point) => `saves ${bytes(point.savedBytes)}, peaks at ${bytes(point.peakBytes)} ` +
    `and recomputes ${percent(point.extraFlops)} of a step`;
  const draw = (tag, attributes, text = "", parent = $("curve")) => {
    const shape = parent.appendChild(document.createElementNS(parent.namespaceURI, tag));
    for (const [name, value] of Object.entries(attributes)) shape.setAttribute(name, value);
    return Object.assign(shape, { textContent: text });
  };
  const label = (text, at, level, anchor) => draw("text", { x: at, y: level, "text-anchor": anchor }, text);

  $("curve").replaceChildren();
  draw("path", { class: "axis", d: `M${left} ${top}V${bottom}H${right}` });
  label(bytes(mostBytes), left - 6, top + 4, "end");
  label("saved", left - 6, (top + bottom) / 2 + 4, "end");
  label("0", left - 6, bottom + 4, "end");
  label("0%", left + 12, bottom + 22, "middle");
  label("recomputation", (left + right) / 2, bottom + 22, "middle");
  label(percent(mostFlops), right, bottom + 22, "middle");
  draw("polyline", { class: "line", points: curve.map((point) => `${x(point)},${y(point)}`).join(" ") });
  for (const point of curve) {
    const dot = draw("circle", { class: "point", cx: x(point), cy: y(point), r: 5 });
    draw("title", {}, describe(point), dot);
    dot.onclick = () => {
      [$("strategy").value, $("limit").value, $("amount").value] = ["Budgeted", "savedBytes", point.savedBytes];
      changed();
    };
  }
  draw("circle", { class: "now", cx: x(report), cy: y(report), r: 9 });
  $("costs").textContent = `This result (ringed) ${describe(report)}. Click a point to take it.`;
}

// Taking away

function curl(options) {
  const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const file = /^[\w.-]+$/.test(model.name) ? model.name : `"${model.name.replace(/["\\]/g, "\\$&")}"`;
  return [
    `curl ${quoted(new URL("autodiff", location).href)}`,
    ...($("token").value ? ['-H "Authorization: Bearer $GRADSTITCH_TOKEN"'] : []),
    `-F ${quoted(`fwdGraph=@${file}`)}`,
    `--form-string ${quoted(`options=${JSON.stringify(options)}`)}`,
  ].join(" \\\n  ");
}

function save(name, content) {
  const href = URL.createObjectURL(new Blob([content]));
  element("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

async function download(part, name, signal) {
  const { svg, ...info } = shown.reply;
  if (part === "info") return save(name, JSON.stringify(info, null, 2));
  const reply = await post("autodiff", model, { ...shown.options, include: [part], graphFormat: "onnx" }, signal);
  const binary = atob(reply[part].data);
  save(name, new Uint8Array(binary.length).map((_, at) => binary.charCodeAt(at)));
}

// Wiring

function on(target, event, handle) {
  target.addEventListener(event, (happened) => {
    happened.preventDefault();
    handle(happened);
  });
}

on($("example"), "change", openExample);
on($("file"), "change", ({ target }) => {
  openOwn(target.files[0]);
  target.value = ""; // So that the same file can be chosen again.
});
on(document, "dragover", () => document.body.classList.add("dragging"));
on(document, "dragleave", () => document.body.classList.remove("dragging"));
on(document, "drop", ({ dataTransfer }) => {
  document.body.classList.remove("dragging");
  openOwn(dataTransfer.files[0]);
});
on($("sign-in"), "submit", () => open(model));
on($("options"), "submit", compile);
on($("options"), "change", ({ target }) => target === $("filter") || changed());
on($("filter"), "input", ({ target }) => {
  for (const label of $("required").children) label.hidden = !label.textContent.includes(target.value);
});
on($("all"), "click", () => tickVisible(true));
on($("none"), "click", () => tickVisible(false));
on($("picture"), "click", ({ target }) => target.classList.toggle("zoomed"));
on($("save-example"), "click", () => save(model.name, model));
on($("copy"), "click", () => {
  // Without HTTPS a page has no clipboard, but the selection is ready to copy.
  getSelection().selectAllChildren($("curl"));
  navigator.clipboard?.writeText($("curl").textContent);
});
for (const button of $("downloads").children) {
  on(button, "click", () => attempt("Fetching", (signal) => download(button.dataset.part, button.textContent, signal)));
}
openExample();
