import random
import re
from types import SimpleNamespace

import pytest
from hypothesis import given, settings, strategies as st

from torchkiln.inject.compiler import declarations, modes, prune
from torchkiln.inject.compiler.folders import Folders
from torchkiln.inject.compiler.preprocessed import Reader, Unreadable

TORCH, OTHER = "/t/include/ATen/Functions.h", "/sdk/include/ATen/Functions.h"


def pruned(own, torch="", *, other="", device=False):
    included = "".join(
        f'# 1 "{path}" 1\n{text}\n# 2 "/a.cu" 2\n' for path, text in ((OTHER, other), (TORCH, torch))
    )
    reader, text = Reader(Folders(["/t/include"])), f'# 0 "/a.cu"\n{included}{own}\n'
    result = prune.pruned(reader.read(text), device=device)
    assert reader.text_of_others(result) == reader.text_of_others(text)
    return result


def code(*arguments, **options):
    return " ".join(re.sub(r"(?m)^# \d.*", "", pruned(*arguments, **options)).split())


NAMED = [
    "inline int NAME(int x = T{}) { return x; }",
    "int NAME(const char* text = \"};{\", char c = '{');",
    'inline auto NAME() { return R"x(})x"; }',
    "template <class T, class = std::enable_if_t<(sizeof(T) > 1)>> T NAME(T x) noexcept(true) { return x; }",
    '[[nodiscard]] __attribute__((visibility("default"))) static inline long NAME() {}',
    "struct NAME final : Base<int, (1 > 2)> { NAME() : a{1}, b(2) {} int a, b; };",
    "template <class T> class NAME;",
    "template <> struct NAME<int> {};",
    "using NAME = std::function<void(int)>;",
    "using other::NAME;",
    "typedef struct { int a; } NAME;",
    "typedef int (*NAME)(void *);",
    "enum Colour { red = f(1, 2), NAME };",
    "enum class NAME : int { a };",
    "constexpr long NAME = 1'000'000;",
    "template <class T> constexpr bool NAME = false;",
    "extern Object *first, *NAME;",
    "int NAME(struct Definition*);",
    "int definition_of(struct NAME*);",
]


@pytest.mark.parametrize("declaration", NAMED)
def test_a_declaration_stays_exactly_when_its_name_is_spelled(declaration):
    assert declaration in code("int x = NAME;", declaration)
    assert code('auto x = "NAME";', declaration) == 'auto x = "NAME";'


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.sampled_from(NAMED[:12]), st.booleans()), max_size=8), st.sampled_from(" \n"))
def test_neighbours_do_not_change_what_stays(chosen, gap):
    texts = [form.replace("NAME", f"name{number}") for number, (form, _) in enumerate(chosen)]
    used = [number for number, (_, is_used) in enumerate(chosen) if is_used]
    own = f"int x = f({', '.join(f'name{number}' for number in used)});"
    assert code(own, gap.join(texts)) == " ".join([*(texts[number] for number in used), own])


def test_any_text_is_split_without_a_gap_or_refused():
    words = [
        "{",
        "}",
        ";",
        "(",
        ")",
        "<",
        ">",
        '"',
        "'",
        "namespace",
        "struct",
        "template",
        "a",
        "\n#",
        "\n",
        "=",
    ]
    chance = random.Random(0)
    refused = 0
    for _ in range(2000):
        text = " ".join(chance.choices(words, k=chance.randrange(12)))
        assert len(declarations.code_only(text)) == len(text)
        spans = declarations.split(declarations.code_only(text)) or []
        assert [span.start for span in spans] == [0, *(span.end for span in spans)][: len(spans)]
        try:
            pruned("", text, device=True)
        except Unreadable:
            refused += 1
    assert 0 < refused < 2000


@pytest.mark.parametrize(
    "declaration",
    [
        "static Registration registration(1);",
        "Registration registration;",
        "int defined_here() { return 1; }",
        "template struct Instantiated<int>;",
        "inline bool operator==(A a, A b) { return true; }",
        'static_assert(sizeof(long) == 8, "");',
        "inline void launch() { kernel<float><<<1, 1>>>(); }",
        "static __attribute__((global)) void kernel() {}",
        "using namespace at;",
    ],
)
def test_what_has_an_effect_without_being_named_stays(declaration):
    assert declaration in code("", declaration)


def test_only_files_in_torchs_real_folder_lose_text():
    unused = "inline int unused() { return 1; }"
    assert code("", unused) == ""
    assert code("", other=unused) == unused
    assert code(f'# 5 "{TORCH}"\n{unused}') == unused  # after #line


def test_every_overload_stays():
    kept = code("float y = abs(0.5f);", "inline double abs(double x) { return x; }", other="int abs(int);")
    assert "abs(double" in kept and "abs(int)" in kept


def test_a_specialization_stays_where_its_type_is_in_use():
    torch = """struct Tensor {}; struct Graph {}; using Index = long;
    namespace pybind11 { template <class T> struct caster {}; template <class T> void cast(T) { caster<T>(); }
    template <> struct caster<::Tensor> {}; template <> struct caster<::Graph> {};
    template <> struct caster<Index> {}; }"""
    kept = code("void f(Tensor t) { pybind11::cast(t); }", torch)
    assert "caster<::Tensor>" in kept and "caster<Index>" in kept
    assert "Graph" not in kept
    assert "caster" not in code("void f(Tensor t) { cast(t); }", torch)


def test_a_member_that_is_defined_outside_its_class_goes_with_the_class():
    torch = (
        "struct A { int size(); }; struct B { int size(); }; inline int A::size() {} inline int B::size() {}"
    )
    kept = code("int n = A().size();", torch)
    assert "A::size" in kept and "B" not in kept


@pytest.mark.parametrize(
    "member",
    [
        "int NAME() const;",
        "static inline std::pair<int, long> NAME(int x = f(1, 2)) noexcept { return {x, x}; }",
        "template <class T> ::at::Tensor& NAME(T) &&;",
        '[[deprecated("no")]] void NAME() = delete;',
        "using NAME = std::function<void(int)>;",
        "struct NAME final : Base { int x; };",
    ],
)
def test_a_member_stays_exactly_when_its_name_is_spelled(member):
    torch = f"template <class U> class A {{ int a; public: {member} private: int b; }};"
    assert member in code("A<int> x = NAME;", torch)
    assert "{ int a; public: private: int b; };" in code("A<int> x;", torch)


@pytest.mark.parametrize(
    "member",
    [
        "explicit A(int);",
        "~A();",
        "operator bool() const;",
        "virtual void act();",
        "void act() override;",
        "void inherited();",
        "friend void act(A);",
        "B (data);",
        "void (*data)(int);",
        "B (B::*data)(int);",
        "int act(), data;",
        "int data : width(3);",
        "std::function<void(int)> data;",
        "struct Inner {} data;",
        "using B::act;",
    ],
)
def test_a_member_that_matters_without_being_named_stays(member):
    assert member in code("A a;", f"struct B {{ virtual void inherited(); }}; struct A : B {{ {member} }};")


def test_only_a_definition_that_may_be_virtual_keeps_its_class():
    virtual = "struct V { V(); virtual int size(); };"
    plain = "struct P { int size(); }; inline int P::size() {}"
    assert code("", f"{virtual} inline V::V() {{}} {plain}") == ""
    assert "V::size" in code("", f"{virtual} inline int V::size() {{}}")


def test_a_table_for_python_stays_only_if_it_is_named_or_calls():
    table = "static PyMethodDef methods[] = {{name, reinterpret_cast<PyCFunction>(f), 1UL << 2, sizeof(T)}};"
    assert code("", table) == ""
    assert "methods" in code("", table.replace("name", "name()"))


def test_a_device_pass_needs_none_of_the_hosts_variables():
    torch = "static Registration registration(1); __attribute__((device)) int counter;"
    assert code("", torch, device=True) == "__attribute__((device)) int counter;"
    assert code("", "int aliased() { return 1; }", device=True) == "int aliased() { return 1; }"


def test_pragmas_stay_and_keep_the_declaration_that_may_be_theirs():
    torch = "#pragma pack(push, 1)\nstruct A {};\n#pragma nv_exec_check_disable\ninline void f() {}\n"
    assert (
        code("int x;", torch)
        == "#pragma pack(push, 1) #pragma nv_exec_check_disable inline void f() {} int x;"
    )


def test_code_keeps_its_line():
    assert f'# 1 "{TORCH}" 1\n\n\n  void kept();' in pruned(
        "int x = kept();", "void gone();\n\n  void kept();"
    )


def test_a_device_pass_loses_only_the_bodies_of_plain_host_functions():
    torch = """struct A { A() : x{1} { one(); } template <class F> void each(F f) { two(); }
    __attribute__((device)) int get() { three(); } constexpr int size() { four(); } };
    inline auto make(A) { five(); } inline void run(A) { six(); }"""
    own = "void f() { run(make(A())); A().each(A().size() + A().get()); seven(); }"
    calls = r"(one|two|three|four|five|six|seven)\(\)"
    assert re.findall(calls, code(own, torch, device=True)) == ["two", "three", "four", "five", "seven"]
    assert len(re.findall(calls, code(own, torch))) == 7


@pytest.mark.parametrize(
    ("line", "header", "way"),
    [
        ("nvcc -c a.cu --ptxas-options=-v -Xptxas -v", TORCH, "pruned"),
        ("nvcc -c a.cu", OTHER, "steps"),
        ("gcc -c a.cpp -MMD -MF a.d -Werror=format-security", TORCH, "pruned"),
        ("gcc -c a.cpp", OTHER, "plain"),
        ("gcc -c a.cpp -Werror", TORCH, "plain"),
        ("nvcc -c a.cu -Xcompiler -O2,-fkeep-inline-functions", TORCH, "plain"),
        ("nvcc -c a.cu -G", TORCH, "plain"),
        ("nvcc -c a.cu -rdc=true", TORCH, "plain"),
        ("nvcc -c a.cu -Xptxas=-v -rdc=true", TORCH, "plain"),
        ("nvcc -c a.cu --ptxas-options=-v -Xcompiler=-flto", TORCH, "plain"),
        ("nvcc -c a.cu -I/my-ptxas -G", TORCH, "plain"),
        ("nvcc -c a.cu --compiler-options '-flto'", TORCH, "plain"),
        ("nvcc -c a.cu -Xptxas=-v --keep", TORCH, "uncached"),
        ("gcc -c a.cpp @flags", TORCH, "uncached"),
        ("gcc -c a.cpp -fprofile-use", TORCH, "uncached"),
        ("gcc -c a.cpp b.cpp", TORCH, "uncached"),
        ("nvcc -c a.cu --keep", TORCH, "uncached"),
        ("nvcc -shared a.cu", TORCH, "uncached"),
    ],
)
def test_in_doubt_a_file_is_compiled_plainly(line, header, way):
    config, command = SimpleNamespace(fast=True, torch_headers=["/t/include"]), [*line.split(), "-o", "a.o"]
    steps = SimpleNamespace(
        config=config, included={header}, own_files={}, later=[], reads_unseen_files=False
    )
    assert modes.choose_compile_mode(command, command[0], steps) == way
