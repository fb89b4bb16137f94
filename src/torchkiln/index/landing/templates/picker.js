// The choice lives in the URL's fragment, and everything on the page is drawn from it.
const data = JSON.parse(document.getElementById("data").textContent);
const [form, pasted, reading, rows, answer] = ["picker", "pasted", "reading", "rows", "answer"].map((id) => document.getElementById(id));
const ALL = "*";
const OTHER = "other";
const TOOLS = {
  pip: "pip", uv: "uv", "requirements.txt": "requirements.txt", "pyproject.toml": "pyproject.toml",
  pixi: "pixi", conda: "conda", "pixi-conda": "pixi (conda)",
};
const TITLES = { package: "Package", torch: "torch", variant: "Variant", with: "Install with", platform: "Platform", python: "Python" };
const VERSION = String.raw`[1-9]\.\d+(?:\.\d+)?(?:(?:a|b|rc)\d+)?(?:\.dev\d+)?`;
const LOCAL = String.raw`[a-z0-9]+(?:\.[a-z0-9]+)*`;
const MOST_BUTTONS = 28;
const narrow = matchMedia("(max-width: 40rem)");
const unique = (values) => [...new Set(values)].filter(Boolean).sort(byNumber);
const packages = unique(data.offers.map((offer) => offer.package)).sort((a, b) => (a === ALL) - (b === ALL));
// A link may come from anybody, and some of these values end up in commands.
const VALID = {
  package: (value) => packages.includes(value),
  torch: (value) => new RegExp(`^(${VERSION}(\\+${LOCAL})?|${OTHER})$`).test(value),
  variant: (value) => new RegExp(`^(${VARIANT}|${OTHER})$`).test(value),
  with: (value) => Object.hasOwn(TOOLS, value),
  platform: (value) => /^\w+$/.test(value),
  python: (value) => /^3\.\d+t?$/.test(value),
};
let choice = {};
// The reader's own choice of tool, which a pasted version overrides only while it stands in the box.
let pickedTool;

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}

// Which offers fit

const isConda = (tool = "") => tool.includes("conda");
const stepsOf = (offer, tool, torch) => data.steps[offer.patches?.[torch] ?? offer.steps][tool === "uv" ? "pip" : tool];

function serves(offer, torch) {
  if (offer.torch === torch) return true;
  if (!isRelease(torch)) return false;
  return offer.torch === data.later ? byNumber(releaseOf(torch), offer.after) > 0 : offer.torch === releaseOf(torch);
}

// A key with no value rules nothing out.
function fitting(wanted) {
  const fits = (offer, key) => !wanted[key] || !offer[key] || offer[key] === wanted[key];
  return data.offers.filter((offer) =>
    ["package", "variant", "platform", "python"].every((key) => fits(offer, key)) &&
    (!wanted.torch || serves(offer, wanted.torch)) && (!wanted.with || stepsOf(offer, wanted.with)));
}

function values(axis, wanted) {
  if (axis === "package") return packages;
  if (axis === "with") return Object.keys(TOOLS).filter((tool) => fitting({ ...wanted, with: tool }).length);
  const found = unique(fitting(wanted).map((offer) => offer[axis])).filter((value) => value !== data.later);
  return axis === "platform" ? found.reverse() : found;
}

// A default is safe only where it cannot replace a torch, so torch and variant have none.
function withDefaults() {
  const wanted = { package: packages[0], ...choice };
  wanted.with ??= values("with", { package: wanted.package })[0];
  wanted.platform ??= values("platform", { package: wanted.package })[0];
  if (wanted.torch && wanted.variant) wanted.python ??= values("python", wanted).at(-1);
  return wanted;
}

// The rows of the picker

function caption(axis, value) {
  if (value === OTHER && axis !== "package") return "Not listed";
  return { variant: variantName(value), with: TOOLS[value], package: value === ALL && "All" }[axis] || value;
}

function row(axis, wanted) {
  const required = axis === "torch" || axis === "variant";
  const listed = [...values(axis, axis === "python" ? { ...wanted, python: "" } : { package: wanted.package })];
  let value = wanted[axis];
  if (axis === "torch" && value && isRelease(value) && !listed.includes(value)) value = releaseOf(value);
  if (axis === "python" && !(isConda(wanted.with) && value && listed.length)) return null;
  if (value && value !== OTHER && !listed.includes(value)) listed.push(value);
  if (listed.length < 2 && (axis === "package" || axis === "platform")) return null;
  if (required) listed.sort(byNumber).push(OTHER);
  const lacking = (one) => one !== OTHER && !fitting({ ...wanted, python: "", [axis]: one === value ? wanted[axis] : one }).length;
  const options = listed.map((one) => ({ value: one, text: caption(axis, one), chosen: one === value, lacking: lacking(one) }));
  return narrow.matches || options.length > MOST_BUTTONS ? menu(axis, options) : buttons(axis, options);
}

function buttons(axis, options) {
  const labels = options.map(({ value, text, chosen, lacking }) =>
    element("label", lacking ? { className: "lacking", title: "Not built with the other choices" } : {},
      element("input", { type: "radio", name: axis, value, checked: chosen, ariaLabel: lacking ? `${text}, not built` : text }),
      element("span", {}, text)));
  return element("fieldset", { className: axis }, element("legend", {}, TITLES[axis]), element("div", {}, ...labels));
}

function menu(axis, options) {
  const entries = options.map(({ value, text, chosen, lacking }) => new Option(lacking && !chosen ? `${text} (not built)` : text, value, false, chosen));
  if (!options.some((option) => option.chosen)) entries.unshift(Object.assign(new Option("Choose", "", false, true), { disabled: true }));
  const select = element("select", { name: axis, id: `menu-${axis}` }, ...entries);
  return element("div", { className: "row" }, element("label", { htmlFor: select.id }, TITLES[axis]), select);
}

// The answer

function treeUrl() {
  const url = new URL(".", location.href);
  // A shell must see one plain word.
  const path = url.pathname.replace(/[^\w%./-]/g, (mark) => "%" + mark.charCodeAt(0).toString(16).toUpperCase());
  return `${url.protocol}//${url.host}${path.slice(0, -1)}`;
}

function filled(text, offer, wanted) {
  const [name, version] = offer.parts[0];
  const pipIgnoresHost = location.protocol === "http:" && !/^(localhost|127(\.\d+){3}|\[::1\])$/.test(location.hostname);
  text = text.replaceAll("\ue000", name).replaceAll("\ue001", version);
  if (offer.torch === data.later) text = text.replaceAll(data.later, releaseOf(wanted.torch));
  // A pin keeps the patch release that the user has.
  if (wanted.torch !== offer.torch && wanted.torch !== releaseOf(wanted.torch)) text = text.replace(/^(torch===?)[\d.]+/m, `$1${wanted.torch}`);
  if (wanted.with === "uv") text = text.replace(/^pip /, "uv pip ");
  return text.replaceAll(`http://${data.site}`, treeUrl)
    .replace(new RegExp(String.raw`(\s--trusted-host )${data.site}`), pipIgnoresHost && wanted.with !== "uv" ? `$1${location.host}` : "");
}

function copyButton(code, what) {
  const button = element("button", { type: "button", className: "copy" }, "Copy");
  button.setAttribute("aria-description", what);
  button.addEventListener("click", async () => {
    getSelection().selectAllChildren(code);
    // Plain HTTP has no clipboard API.
    const copied = await navigator.clipboard?.writeText(code.textContent).then(() => true, () => false);
    button.textContent = copied || document.execCommand("copy") ? "Copied" : "Selected";
    setTimeout(() => (button.textContent = "Copy"), 1500);
  });
  return button;
}

function step(purpose, command) {
  // A line must not break inside an option.
  const pieces = command.split(/( -[a-z-]+)/).flatMap((piece, index) => (index % 2 ? [" ", element("span", {}, piece.slice(1))] : piece));
  const code = element("code", {}, ...pieces);
  return element("div", { className: "step" }, element("h3", {}, purpose), element("pre", {}, code), copyButton(code, purpose));
}

function describe(wanted) {
  const variant = wanted.variant && wanted.variant !== OTHER ? `, ${variantName(wanted.variant)}` : "";
  return `torch ${wanted.torch}${variant}`;
}

function built(offer, wanted) {
  const steps = stepsOf(offer, wanted.with, wanted.torch).map((one) => [one.optional, step(filled(one.purpose, offer, wanted), filled(one.command, offer, wanted))]);
  const [first, main] = [true, false].map((kind) => steps.filter(([optional]) => optional === kind).map(([, drawn]) => drawn));
  const title = ([name, version]) => `${name} ${version.split("+")[0]}`;
  const single = offer.package !== ALL;
  const absent = single ? [] : packages.filter((name) => name !== ALL && !offer.parts.some(([part]) => part === name));
  return [
    element("h2", {}, `${single ? title(offer.parts[0]) : absent.length ? "Some packages" : "All packages"} for ${describe(wanted)}`),
    absent.length && element("p", { className: "caution" }, `No wheel for it: ${absent.join(", ")}.`),
    isForOtherTorch(wanted.with) && element("p", { className: "caution" },
      `This is for ${isConda(wanted.with) ? "conda-forge's pytorch" : "PyTorch's own torch"}, and not for the one that you pasted.`),
    offer.patches && wanted.torch === offer.torch && element("p", { className: "caution" },
      `If your torch is ${Object.keys(offer.patches).join(" or ")}, paste its version above. Each patch has its own torchvision and torchaudio.`),
    ...main,
    first.length && element("details", { className: "first", open: !narrow.matches && !pasted.value },
      element("summary", {}, isConda(wanted.with) ? "Starting without pytorch? Do this instead" : "Starting without torch? Do this first"), ...first),
    ...offer.parts.map((part) => {
      // The server drew and escaped these.
      const sheet = element("div", { className: "sheet", innerHTML: data.sheets[part[2]] });
      if (!single) sheet.prepend(element("h3", {}, title(part)));
      return sheet;
    }),
  ];
}

function whatIsBuilt(wanted) {
  const list = (axis, without) => values(axis, { ...wanted, python: "", ...without }).map((value) => caption(axis, value)).join(", ");
  const pythons = list("python");
  if (pythons) return [`It is built for Python ${pythons}, but not ${wanted.python}.`];
  const tools = list("with");
  if (tools && isConda(wanted.with)) return ["There is a wheel, but that is for PyTorch's own builds of torch, not for conda-forge's."];
  if (tools.startsWith("conda")) return ["There is a conda package, but that is for conda-forge's pytorch."];
  if (tools) return [`No index has this torch, so no project file can bring it. Install with one of: ${tools}.`];
  const variants = list("variant", { variant: "" });
  const torches = list("torch", { torch: "" });
  const others = torches || (!variants && list("torch", { torch: "", variant: "" }));
  // An older CUDA of the same major version runs on the libraries that torch brings.
  const older = values("variant", { ...wanted, variant: "" }).reverse().find((variant) =>
    /^cu\d{3}$/.test(variant) && variant.slice(0, 4) === wanted.variant?.slice(0, 4) && variant < wanted.variant);
  return [
    variants && `For this torch, there are builds for ${variants}.`,
    older && !isConda(wanted.with) && `The ${variantName(older)} build also runs beside your torch. Get it with torchkiln install, which keeps your torchvision.`,
    others && `${torches && wanted.variant ? `For ${variantName(wanted.variant)}, there` : "There"} are builds for torch ${others}. Installing one would replace your torch.`,
  ];
}

function buildIt(wanted) {
  const names = wanted.package === ALL ? packages.slice(0, -1) : [wanted.package];
  return names.map((name) => data.sources[name]).flatMap((source) => [
    element("p", { className: "next" }, source.where),
    !/rocm|xpu/.test(wanted.variant) && step("With torchkiln, which fetches the compilers", source.torchkiln),
    step("With your own compiler and GPU toolkit", source.pip),
  ]);
}

function respond(wanted) {
  const unlisted = wanted.torch === OTHER || wanted.variant === OTHER;
  const name = wanted.package === ALL ? "These packages are" : `${wanted.package} is`;
  if (unlisted) {
    const advice = "A build for another torch would replace yours.";
    return [element("h2", {}, `${name} not built for your torch`), element("p", {}, advice), ...buildIt(wanted)];
  }
  // A build for exactly this version comes before one for its release, and that before one for any later release.
  const rank = (offer) => (offer.torch === wanted.torch ? 0 : offer.torch === data.later ? 2 : 1);
  const [offer] = fitting(wanted).sort((a, b) => rank(a) - rank(b));
  if (wanted.torch && !offer) {
    const reasons = whatIsBuilt(wanted).filter(Boolean).map((text) => element("p", {}, text));
    const how = isConda(wanted.with) ? " from conda" : "";
    return [element("h2", {}, `${name} not built for ${describe(wanted)}${how}`), ...reasons, ...buildIt(wanted)];
  }
  if (wanted.torch && wanted.variant) return built(offer, wanted);
  const missing = wanted.torch ? "Choose your torch's variant" : "Paste or choose your torch";
  return [element("p", { className: "notice" }, `${missing} to get the command. Each build works with one torch, and installing another's would replace yours.`)];
}

// What was pasted

// Gives {torch, variant, origin}, as far as the text says. The whole text must be a version, or this gives null.
function readTorch(text) {
  const plain = text.normalize("NFKC").toLowerCase().replace(/[\s,'"\u2018-\u201d]+/g, " ").replace(/ ?\+ ?/, "+").trim();
  const match = plain.match(new RegExp(String.raw`^(?:(?:py)?torch[ =]*)?v?(${VERSION})(\.post\d{3})?(?:([+ ])(.+))?$`));
  if (!match) return null;
  const [, torch, post, mark, rest = ""] = match;
  // Only conda-forge's builds end like .post303, and only wheels have a label.
  const origin = mark === "+" ? "wheel" : post && "conda";
  const variant = rest.replace(/^cu(?:da)? ?(9|1\d)\.?(\d)(\.with\.pypi\.cudnn)?$/, "cu$1$2").replace(/^rocm ?(\d+\.\d+)(\.[\w.]+)?$/, "rocm$1");
  if (VALID.variant(variant) && !/^(cu1\d|other)$/.test(variant)) return { torch, variant, origin };
  // A bare 3.12 is a Python.
  if (!mark) return torch < "3" ? { torch, origin } : null;
  // A private build. pip drops the leading zeros of a number, so NVIDIA's nv26.02 is nv26.2.
  const own = `${torch}${mark}${rest.replace(/(^|\.)0+(\d+)(?=\.|$)/g, "$1$2")}`;
  return VALID.torch(own) ? { torch: own, origin } : null;
}

function explain(found) {
  if (!found) return ["This page does not understand that. Paste only the version, such as 2.11.0+cu130, or choose below."];
  if (found.variant) return [`That is ${describe(found)}${found.origin === "conda" ? ", from conda" : ""}.`];
  if (!isRelease(found.torch)) return [`That is torch ${found.torch}, which is not a release.`];
  const tool = found.origin ? "" : " If it came from conda-forge, also choose conda.";
  return [`That is torch ${found.torch}. Choose its variant, which `, element("code", {}, "torch.version.cuda"), ` tells.${tool}`];
}

// Wheels are for PyTorch's own builds, and conda packages for conda-forge's.
function isForOtherTorch(tool) {
  return readTorch(pasted.value)?.origin === (isConda(tool) ? "wheel" : "conda");
}

function takePasted() {
  const found = readTorch(pasted.value);
  Object.assign(choice, { torch: found?.torch, variant: found?.variant, with: pickedTool });
  const tool = withDefaults().with;
  if (isForOtherTorch(tool)) choice.with = isConda(tool) ? "pip" : "conda";
  pasted.value.trim() ? reading.replaceChildren(...explain(found)) : forgetPasted();
  save();
}

function forgetPasted() {
  pasted.value = "";
  reading.textContent = "In 1.13.1+cu117, the release is 1.13, and +cu117 means CUDA 11.7.";
}

// Keeping the page and the URL in step

function draw() {
  const wanted = withDefaults();
  const focused = rows.contains(document.activeElement) && document.activeElement.name;
  rows.replaceChildren(...Object.keys(TITLES).map((axis) => row(axis, wanted)).filter(Boolean));
  if (focused) rows.querySelector(`select[name=${focused}], input[name=${focused}]:checked`)?.focus();
  answer.replaceChildren(...respond(wanted).filter(Boolean));
  document.getElementById("summary").textContent = wanted.package === ALL ? packages.slice(0, -1).join(", ") : data.summaries[wanted.package];
  for (const chart of document.querySelectorAll("figure")) chart.hidden = chart.dataset.package !== wanted.package;
}

function save() {
  choice = Object.fromEntries(Object.entries(choice).filter(([, value]) => value));
  // The package is named, since a later one may take the first place.
  const fragment = new URLSearchParams({ package: packages[0], ...choice });
  history.replaceState(null, "", `#${fragment}`);
  draw();
}

function load() {
  const entries = [...new URLSearchParams(location.hash.slice(1))];
  choice = Object.fromEntries(entries.filter(([key, value]) => Object.hasOwn(VALID, key) && VALID[key](value)));
  pickedTool = choice.with;
  forgetPasted();
  draw();
}

rows.addEventListener("change", ({ target: { name, value } }) => {
  if (name === "torch" || name === "variant") forgetPasted();
  choice[name] = value;
  if (name === "with") pickedTool = value;
  save();
});
pasted.addEventListener("input", takePasted);
form.addEventListener("submit", (event) => event.preventDefault());
narrow.addEventListener("change", draw);
addEventListener("hashchange", load);
// After Back, a browser may put old values into the form.
addEventListener("pageshow", load);
const hint = document.getElementById("hint");
hint.append(copyButton(hint.firstChild, "The command that prints your torch's version"));
form.hidden = false;
load();
