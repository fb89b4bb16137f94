// Each word of the filter is read as the one thing that it names, so cu102 is a variant and not part of a note.
const [filter, matches, more] = ["filter", "matches", "more"].map((id) => document.getElementById(id));
const PAGE = 200;
const files = [...document.querySelectorAll("tbody tr")].map((row) => ({ row, ...row.dataset }));
const among = (words, word) => words.split(" ").includes(word);
const textOf = (file, cell) => file.row.cells[cell].firstChild?.textContent.toLowerCase() ?? "";
const isName = (word) => files.some((file) => file.name === word);
let limit = PAGE;

function servesTorch(file, torch) {
  const served = file.torch.split(" ");
  if (served.includes(torch) || !isRelease(torch)) return served.includes(torch);
  const isLater = served.at(-1) === LATER && byNumber(releaseOf(torch), served.at(-2)) > 0;
  return isLater || served.includes(releaseOf(torch)) || served.some((one) => releaseOf(one) === torch);
}

const TERMS = {
  torch: (torch) => [`torch ${torch}`, (file) => servesTorch(file, torch)],
  variant: (variant) => [variantName(variant), (file) => among(file.variant, variant) || file.variant.slice(0, 4) === variant],
  python: (python) => [`Python ${python}`, (file) => among(file.python, python)],
  version: (version) => [`version ${version}`, (file) => `${file.version}.`.startsWith(`${version}.`)],
  arch: (arch) => [`GPU arch ${arch}`, (file) => among(file.arch, arch)],
  state: (state) => [state, (file) => file.state === state],
  name: (name) => [name, (file) => file.name === name],
  gpu: (name, arch) => [`${name.toUpperCase()} (arch ${arch})`, (file) => among(file.arch, arch)],
  text: (text) => [`"${text}"`, (file) => [0, 6, 7].some((cell) => textOf(file, cell).includes(text))],
};
const UNKNOWN_GPU = ["", () => false];
const firstThatMatches = (terms) => terms.find(([, test]) => files.some(test)) ?? terms[0];
const SPELLINGS = [
  [/^\+?cu(?:da)?(\d\d)\.?(\d?)$/, (major, minor) => [TERMS.variant(`cu${major}${minor}`)]],
  [/^\+?cpu$/, () => [TERMS.variant("cpu")]],
  [/^(?:cuda|gpu)$/, () => [["CUDA", (file) => file.variant.startsWith("cu")]]],
  [/^(?:python|py|cp)3\.?(\d+t?)$/, (minor) => [TERMS.python(`3.${minor}`)]],
  [/^(?:py)?torch(\d+\.\d+(?:\.\d+)?)$/, (torch) => [TERMS.torch(torch)]],
  [/^(?:sm|compute)_?(\d+)(\d)[af]?$/, (major, minor) => [TERMS.arch(`${major}.${minor}`)]],
  [/^(tested|untested|failed)$/, (state) => [TERMS.state(state)]],
  [/^(?:nvidia|tesla|geforce|quadro|titan|jetson|grid|amd|radeon|pascal|volta|turing|ampere|ada|hopper|blackwell|[rg]tx\w*|(?:g?[abhklmptv]|mx|mi)\d+[a-z]?)$/, () => [UNKNOWN_GPU]],
  [/^(1\d)\.(\d)$/, (major, minor) => [firstThatMatches([TERMS.variant(`cu${major}${minor}`), TERMS.arch(`${major}.${minor}`), TERMS.version(`${major}.${minor}`)])]],
  [/^(3\.\d+)$/, (number) => [firstThatMatches([TERMS.python(number), TERMS.version(number)])]],
  [/^([5-9]\.\d)$/, (number) => [firstThatMatches([TERMS.arch(number), TERMS.version(number)])]],
  [/^(\d+\.\d+)$/, (number) => [firstThatMatches([TERMS.torch(number), TERMS.version(number)])]],
  [/^(\d+\.\d+\.\d+)$/, (number) => [firstThatMatches([TERMS.version(number), TERMS.torch(number)])]],
  [new RegExp(String.raw`^(?:torch)?(\d[\w.]*)\+(${VARIANT})$`), (torch, variant) => [TERMS.torch(torch), TERMS.variant(variant)]],
];

function termsOf(word, isBesideGpu) {
  const name = word.replaceAll("_", "-");
  if (isName(name)) return [TERMS.name(name)];
  for (const [spelling, meaning] of SPELLINGS) {
    const match = word.match(spelling);
    if (match) return meaning(...match.slice(1));
  }
  // A strange word may be part of that GPU's name, as in Apple M4.
  return [firstThatMatches([...(isBesideGpu ? [UNKNOWN_GPU] : []), TERMS.text(word), TERMS.text(word.replaceAll("-", "_"))])];
}

function addLink(file) {
  const cell = file.row.cells[0];
  if (cell.querySelector("a")) return;
  cell.replaceChildren(Object.assign(document.createElement("a"), { href: cell.dataset.link, textContent: cell.firstChild.data }));
}

function read(typed) {
  let text = typed.normalize("NFKC").toLowerCase().replace(/[\s'",]+/g, " ")
    .replace(/\b((?:py)?torch|python|cuda)[ =]+(?=\d)/g, "$1").replace(/\bnot tested\b/g, "untested").replace(/\b([rg]tx)-/g, "$1 ");
  const gpus = [];
  for (const [arch, pattern] of Object.entries(GPUS)) {
    text = text.replace(new RegExp(pattern, "g"), (name) => (isName(name) ? name : (gpus.push(TERMS.gpu(name, arch)), "")));
  }
  return [...text.split(" ").filter(Boolean).flatMap((word) => termsOf(word, gpus.length)), ...gpus];
}

function apply() {
  const terms = read(filter.value);
  const found = files.filter((file) => terms.every(([, test]) => test(file)));
  const shown = new Set(found.slice(0, limit));
  for (const file of files) file.row.classList.toggle("shown", shown.has(file));
  shown.forEach(addLink);
  const meaning = terms.map(([name]) => name).join(", ");
  const count = `${files.length} file${files.length === 1 ? "" : "s"}`;
  matches.textContent = !terms.length ? count : found.length ? `${found.length} of ${count}: ${meaning}` : `No match for ${meaning}`;
  if (terms.includes(UNKNOWN_GPU)) matches.textContent = "Unknown GPU. Type its arch, such as sm_86: nvidia-smi --query-gpu=compute_cap --format=csv prints it.";
  document.querySelector("table").hidden = !found.length;
  more.hidden = found.length <= limit;
  more.textContent = `Show the other ${found.length - limit}`;
}

function load() {
  filter.value = new URLSearchParams(location.hash.slice(1)).get("filter") ?? "";
  apply();
}

filter.addEventListener("input", () => {
  limit = PAGE;
  history.replaceState(null, "", `#${new URLSearchParams({ filter: filter.value })}`);
  apply();
});
more.addEventListener("click", () => {
  const next = limit;
  limit = Infinity;
  apply();
  document.querySelectorAll("tr.shown a")[next].focus();
});
addEventListener("hashchange", load);
document.getElementById("search").hidden = false;
load();
