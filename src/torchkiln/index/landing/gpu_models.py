"""The names by which people and nvidia-smi call GPUs, for the filter of the table of files."""

# A name that several archs share, such as "RTX 6000" or "Titan X", is left out.
_MODELS = {
    "3.5": "k20x?|k40[cm]?|gtx ?780",
    "3.7": "k80",
    "5.0": "m10|gtx ?7(45|50)",
    "5.2": "m4|m[46]0|gtx ?9[05-8]0",
    "6.0": "g?p100",
    "6.1": "p40?|p[2456]000|gtx ?10([5-8]0)?|10[5-8]0|titan xp",
    "7.0": "g?v100s?|titan v",
    "7.5": "t4g?|t1000|gtx ?16([356]0)?|rtx ?20([678]0)?|20[678]0|titan rtx|quadro rtx ?[4568]000",
    "8.0": "a[18]00|a30",
    "8.6": "a2|a10g?|a16|a40|(rtx ?)?a([2456]000|[45]500)|rtx ?30([5-9]0)?|30[5-9]0",
    "8.7": "(jetson )?(agx )?orin( nano| nx)?",
    "8.9": "l4|l20|l40s?|rtx ?40([5-9]0)?|40[5-9]0|rtx ?[2456][05]00( sff)? ada( generation)?",
    "9.0": "h[128]00|h20|gh200",
    "10.0": "b100|g?b200",
    "10.3": "g?b300",
    "11.0": "(jetson )?(agx )?thor",
    "12.0": "rtx ?50([5-9]0)?|50[5-9]0|rtx pro [2456][05]00( blackwell)?",
    "12.1": "gb10|dgx spark",
}
_BRAND = "nvidia|tesla|geforce|quadro"
_EDITION = (
    r"ti|super|d|laptop gpu|(with )?max-q( design)?|sxm\d?|pcie|nvl|hbm\de?|\d+ ?gb?|mig \S+"
    r"|(server|workstation) edition"
)
# For each arch, a JavaScript pattern of whole words in lower case.
PATTERNS = {
    arch: rf"(?<!\S)(({_BRAND}) )*({models})([ -]?({_EDITION}))*(?!\S)" for arch, models in _MODELS.items()
}
