// The page holds every choice as a section. This shows one, with the page's own address in its commands.
const form = document.getElementById("picker");
const titles = { package: "Package", installer: "Installer", torch: "torch", variant: "Variant", python: "Python" };
const axes = Object.keys(titles);
const builds = [...document.querySelectorAll(".choice")].flatMap((section) => {
  section.hidden = true;
  return section.dataset.installer.split(" ").map((installer) => ({ ...section.dataset, installer, section }));
});
const templates = new WeakMap();
let chosen = builds[0];

function treeUrl() {
  const url = new URL(".", location.href);
  url.username = url.password = "";
  // A shell must see one plain word.
  const path = url.pathname.replace(/[^\w%./-]/g, (mark) => "%" + mark.charCodeAt(0).toString(16).toUpperCase());
  return `${url.protocol}//${url.host}${path.slice(0, -1)}`;
}

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function caption(axis, value) {
  return axis === "variant" ? value.replace("cpu", "CPU").replace(/^cu(\d+)(\d)$/, "CUDA $1.$2") : value;
}

// A row offers what exists under the package and installer above it.
function offers(axis) {
  const above = axes.slice(0, Math.min(axes.indexOf(axis), 2));
  const rivals = builds.filter((build) => above.every((other) => build[other] === chosen[other]));
  const values = [...new Set(rivals.map((build) => build[axis]).filter(Boolean))];
  return axis === "installer" ? values : values.sort((a, b) => a.localeCompare(b, "en", { numeric: true }));
}

// The build with that value which keeps most of the present choice, upper rows first.
function nearest(axis, value) {
  const kept = (build) => axes.reduce((score, other) => 2 * score + (build[other] === chosen[other]), 0);
  return builds.filter((build) => build[axis] === value).reduce((best, build) => (kept(build) > kept(best) ? build : best));
}

function option(axis, value) {
  const input = element("input", { type: "radio", name: axis, value, checked: chosen[axis] === value });
  const target = nearest(axis, value);
  const moved = axes.slice(0, axes.indexOf(axis)).find((other) => target[other] !== chosen[other]);
  const hint = moved ? { className: "elsewhere", title: `Changes ${titles[moved]} to ${target[moved]}` } : {};
  return element("label", hint, input, element("span", {}, caption(axis, value)));
}

function copyButton(code) {
  const button = element("button", { type: "button" }, "Copy");
  button.addEventListener("click", async () => {
    getSelection().selectAllChildren(code);
    // Plain HTTP has no clipboard API.
    const copied = await navigator.clipboard?.writeText(code.textContent).then(() => true, () => false);
    button.textContent = copied || document.execCommand("copy") ? "Copied" : "Selected";
    setTimeout(() => (button.textContent = "Copy"), 1500);
  });
  return button;
}

function show(build) {
  chosen.section.hidden = true;
  chosen = build;
  chosen.section.hidden = false;
  const rows = axes.map((axis) => [axis, offers(axis)]).filter(([, values]) => values.length);
  form.replaceChildren(
    ...rows.map(([axis, values]) => {
      const options = element("div", {}, ...values.map((value) => option(axis, value)));
      return element("fieldset", {}, element("legend", {}, titles[axis]), options);
    }),
  );
  for (const code of chosen.section.querySelectorAll("pre code")) {
    if (!templates.has(code)) {
      templates.set(code, code.textContent.replaceAll(form.dataset.root, treeUrl));
      code.closest(".step").append(copyButton(code));
    }
    code.textContent = templates.get(code).replace(/^pip /, chosen.installer === "uv" ? "uv pip " : "pip ");
  }
  for (const chart of document.querySelectorAll("figure")) chart.hidden = chart.dataset.package !== chosen.package;
}

form.addEventListener("change", ({ target }) => {
  show(nearest(target.name, target.value));
  form.querySelector(`input[name=${target.name}]:checked`).focus();
});
form.hidden = false;
show(chosen);
