// What both pages know of torch's versions and variants.
const VARIANT = String.raw`cpu|cu\d{2,3}|rocm\d+\.\d+|xpu`;

const releaseOf = (torch) => torch.split(".", 2).join(".");
const isRelease = (torch) => /^\d+\.\d+(\.\d+)?$/.test(torch);
const byNumber = new Intl.Collator("en", { numeric: true }).compare;

function variantName(variant) {
  return variant.replace(/^cu(\d\d)$/, "CUDA $1").replace(/^cu(\d\d)(\d)$/, "CUDA $1.$2")
    .replace(/^rocm/, "ROCm ").replace(/^.pu$/, (name) => name.toUpperCase());
}
