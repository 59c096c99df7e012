"""The pp and ep axes, against slices that are worked out here."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

import coloshard
from support import shards, tensors, tiny
from support.command import (
    BUILD,
    CHECK_FAILED,
    COLOTRAIN,
    HANG_SECONDS,
    WRONG_USAGE,
    assert_mentions,
    assert_verifies,
    listed,
    metrics,
    mpirun,
    problems,
    refused,
    report,
    run,
    snapshot,
    train,
)
from support.dcp import assert_dcp_loads
from support.edits import editing_json, flip_bit, write_layout
from support.slices import Mesh, Slicer
from support.tensors import Tensor

EVEN, UNEVEN = Mesh(2, 2, 2, 2), Mesh(pp=3, dp=2, ep=4)


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """Maps a family to a folder that transformers saved. Do not change it."""
    root = tmp_path_factory.mktemp("families")

    def folder(family):
        if family == "kimi_k2":  # It is DeepSeek-V3 under another name.
            shutil.copytree(folder("deepseek_v3"), root / family, dirs_exist_ok=True)
            with editing_json(root / family / "config.json") as config:
                config["model_type"] = family
        elif not (root / family).exists():
            tiny.tiny_model(family).save_pretrained(root / family)
        return root / family

    return folder


@pytest.fixture
def mixture(saved):
    """A copy of a tiny Qwen3-MoE, which has a tensor for each expert."""
    return shutil.copytree(saved("qwen3_moe"), Path("mixture"))


def assert_sliced(folder, source, mesh):
    whole = tensors.load_folder(source)
    is_tied = not any(name.endswith("lm_head.weight") for name in whole)
    shards.assert_ranks_hold(folder, whole, mesh, Slicer(source, is_tied))


def assert_merges_back(folder, source):
    run("merge", folder, "-o merged --overwrite")
    assert tensors.load_folder("merged") == tensors.load_folder(source)


def rewrite(folder, whole, **settings):
    tensors.save(folder / "model.safetensors", whole)
    with editing_json(folder / "config.json") as config:
        config.update(settings)


@pytest.mark.parametrize("family", [*tiny.NAMED, "kimi_k2"])
def test_each_rank_holds_its_slices_and_they_merge_back(saved, family):
    """The second mesh is reached from the first."""
    source = saved(family)
    for mesh, origin, folder in [(EVEN, source, "even"), (UNEVEN, "even", "uneven")]:
        run("distribute", origin, f"--mesh {mesh} -o", folder)
        assert_sliced(folder, source, mesh)
        assert_merges_back(folder, source)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize(
    ("mesh", "note"), [(Mesh(pp=9), "stages get none"), (Mesh(ep=11), "ep get none")], ids=str
)
def test_ranks_beyond_the_layers_or_the_experts_get_none(saved, family, mesh, note):
    assert note in run("distribute", saved(family), f"--mesh {mesh} -o out").stderr
    assert_sliced("out", saved(family), mesh)
    assert_verifies("out")
    assert_dcp_loads("out", load_file(saved(family) / "model.safetensors"))


def test_a_tied_head_is_on_the_first_and_the_last_stage(tiny_model):
    source, name, mesh = tiny_model("llama-tied"), "model.embed_tokens.weight", Mesh(pp=4, tp=2)
    run("distribute", source, f"--mesh {mesh} -o out")
    assert_sliced("out", source, mesh)
    assert [rank for rank in range(8) if name in shards.boxes_of("out", rank)] == [0, 1, 6, 7]
    assert listed("plan", source, f"--mesh {mesh}")[name]["on"] == {"pp": [0, 3]}
    renamed = listed("plan", source, f"--mesh {mesh} --rename lm_head=output --rename embed=in")
    assert renamed["model.in_tokens.weight"]["on"] == {"pp": [0, 3]}

    for path in Path("out").glob("rank-0000[01]*"):
        path.unlink()
    with coloshard.open("out") as checkpoint:  # The last stage's copy stands in for the first's.
        expected = load_file(source / "model.safetensors")[name].numpy()
        assert np.array_equal(checkpoint["lm_head.weight"][...], expected)


@pytest.mark.parametrize(
    ("variant", "first", "last"),
    [
        ("gpt2-untied", "wte wpe", "ln_f lm_head"),
        ("opt", "embed_tokens embed_positions", "final_layer_norm embed_tokens"),
        ("opt-350m", "embed_tokens embed_positions project_in", "project_out embed_tokens"),
        ("neox", "embed_in", "final_layer_norm embed_out"),
        ("bloom", "word_embeddings word_embeddings_layernorm", "ln_f word_embeddings"),
    ],
)
def test_what_is_outside_the_layers_is_at_its_own_end(tiny_model, variant, first, last):
    modules = [set(), set(), set()]
    for name, tensor in listed("plan", tiny_model(variant), "--mesh pp=3").items():
        if layer := re.search(r"\.(\d+)\.", name):
            assert tensor["on"] == {"pp": [int(layer[1])]}
            continue
        for stage in tensor["on"]["pp"]:
            modules[stage].add(name.split(".")[-2])
    assert modules == [set(first.split()), set(), set(last.split())]


def test_to_a_dense_model_ep_is_more_dp(llama):
    assert "no experts" in run("distribute llama --mesh dp=2,ep=3,tp=2 -o with-ep").stderr
    run("distribute llama --mesh 6x2 -o without")
    files = [
        {name: it for name, it in snapshot(folder).items() if name.endswith(".safetensors")}
        for folder in ["with-ep", "without"]
    ]
    assert len(files[0]) == 12
    assert files[0] == files[1]


@pytest.mark.parametrize("family", ["qwen3_moe", "llama4_text"])
def test_fp8_scales_are_whole_beside_their_weights(saved, family):
    source = shutil.copytree(saved(family), Path("fp8"))
    whole = tensors.load_folder(source)
    for name, tensor in list(whole.items()):
        if name.removesuffix(".weight").endswith("_proj"):
            *stack, rows, columns = tensor.shape
            whole[name] = Tensor.random("F8_E4M3", tensor.shape)
            whole[f"{name}_scale_inv"] = Tensor.random(
                "F32", [*stack, -(-rows // 4), -(-columns // 4)]
            )
    rewrite(source, whole, quantization_config={"quant_method": "fp8", "weight_block_size": [4, 4]})
    run(f"distribute fp8 --mesh {EVEN} -o out")
    assert_sliced("out", source, EVEN)
    assert_merges_back("out", source)


def test_packed_values_go_with_their_layer_and_their_expert(mixture):
    whole = tensors.load_folder(mixture)
    for name in [name for name in whole if name.endswith("_proj.weight")]:
        rows, columns = whole.pop(name).shape
        whole[name.replace(".weight", ".qweight")] = Tensor.random("I32", [-(-columns // 8), rows])
        whole[name.replace(".weight", ".scales")] = Tensor.random("F16", [1, rows])
    rewrite(mixture, whole, quantization_config={"quant_method": "gptq", "bits": 4})
    run(f"distribute mixture --mesh {EVEN} -o out")
    assert_sliced("out", mixture, EVEN)
    assert_merges_back("out", mixture)


def test_values_that_cannot_be_cut_inside_a_byte_stay_with_their_expert(mixture):
    name = "model.layers.3.mlp.experts.4.up_proj.codes"
    whole = tensors.load_folder(mixture) | {name: Tensor.random("F4", [2, 3])}
    rewrite(mixture, whole, quantization_config={"quant_method": "other"})
    assert f"replicating {name}" in run(f"distribute mixture --mesh {EVEN} -o out").stderr
    assert [rank for rank in range(16) if name in shards.boxes_of("out", rank)] == [10, 11, 14, 15]
    assert_merges_back("out", mixture)


def test_a_prediction_layer_is_on_the_last_stage_with_its_experts_apart(saved):
    source = shutil.copytree(saved("deepseek_v3"), Path("source"))
    whole, layers = tensors.load_folder(source), Slicer(source).layers
    last, extra = f"layers.{layers - 1}.", f"layers.{layers}."
    whole |= {name.replace(last, extra): tensor for name, tensor in whole.items() if last in name}
    whole[f"model.{extra}eh_proj.weight"] = Tensor.random("F32", [6, 12])
    rewrite(source, whole, num_nextn_predict_layers=1)
    run(f"distribute source --mesh {EVEN} -o out")
    assert_sliced("out", source, EVEN)
    assert_merges_back("out", source)


def test_a_model_without_rules_is_refused_or_split_for_storage():
    whole = {"layers.0.w": Tensor.random("F16", [29, 3]), "scalar": Tensor.random("F32", [])}
    tensors.save("in.safetensors", whole)
    for axis in ["pp=2", "ep=2"]:
        saying = [axis, "--layout storage"]
        refused("distribute in.safetensors --mesh", axis, code=WRONG_USAGE, saying=saying)

    def select(name, shape, mesh, rank):
        at, selection = mesh.coordinates(rank), [torch.arange(length) for length in shape]
        for size, index in [(2, at.pp), (4, 2 * at.dp + at.ep), (2, at.tp)] if shape else []:
            selection[0] = shards.chunk(selection[0], size, index)
        return selection

    run(f"distribute in.safetensors --mesh {EVEN} --layout storage")
    shards.assert_ranks_hold("in-pp2-dp2-ep2-tp2", whole, EVEN, select)


def test_other_commands_read_such_shards(mixture):
    plan = report(f"plan mixture --mesh {EVEN}")
    written = report(f"distribute mixture --mesh {EVEN} -o out")
    assert plan["bytes_per_rank"] == [shards.data_bytes("out", rank) for rank in range(EVEN.size)]
    assert written["bytes"] == sum(plan["bytes_per_rank"])
    for result in [plan, written, report("inspect out"), report("verify out")]:
        assert result["mesh"] == EVEN._asdict()
    run("diff out mixture")
    assert_dcp_loads("out", load_file(mixture / "model.safetensors"))

    flip_bit("out/rank-00011-part-1.safetensors")
    assert_mentions(" ".join(problems("out")), "rank-00011")


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "gemma2"])
def test_materialize_fills_a_model_from_them(saved, family):
    run("distribute", saved(family), f"--mesh {EVEN} -o out")
    expected = transformers.AutoModelForCausalLM.from_pretrained(saved(family))
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(expected.config)
    coloshard.materialize(model, "out")
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "form", ["--compress -o kept", pytest.param("--format hdf5 -o kept", marks=pytest.mark.hdf5)]
)
def test_a_compressed_copy_and_an_archive_keep_the_layout(mixture, form):
    run(f"distribute mixture --mesh {UNEVEN} --dtype bf16 --master -o out")
    written = report("convert out", form)
    assert written["bytes"] >= report("inspect out")["bytes"]
    assert_verifies("kept")
    run("convert kept -o back")
    assert snapshot("back") == snapshot("out")


def test_parts_that_are_written_apart_make_the_whole(mixture):
    run(f"distribute mixture --mesh {EVEN} -o whole")
    for ranks in ["0-4", "5-12", "13-15"]:
        run(f"distribute mixture --mesh {EVEN} --ranks {ranks} -o {ranks}")
        assert_verifies(ranks, "--ranks", ranks)
        refused("merge", ranks, "-o merged", code=CHECK_FAILED, saying=["rank"])
        shutil.copytree(ranks, "joined", dirs_exist_ok=True)
    assert snapshot("joined") == snapshot("whole")


def test_only_a_mesh_with_pp_or_ep_has_the_second_version(saved):
    """Earlier releases refuse a manifest by its version, and know only these tokens."""
    run("distribute", saved("gpt_oss"), "--mesh pp=1,dp=2,ep=1,tp=2 -o old")
    run("distribute", saved("gpt_oss"), "--mesh ep=2 -o new")
    old, new = (json.loads(Path(it, "coloshard.json").read_text()) for it in ["old", "new"])
    assert (old["version"], [axis["name"] for axis in old["mesh"]]) == (1, ["dp", "tp"])
    for layout in (tensor["layout"] for tensor in old["tensors"].values()):
        assert "on" not in layout
        tokens = layout["split"] if isinstance(layout, dict) else layout
        assert set(tokens) <= {"R", "S0", "S1", "S10"}
    assert (new["version"], [axis["name"] for axis in new["mesh"]]) == (2, list(Mesh._fields))

    with editing_json("new/coloshard.json") as manifest:
        manifest["tensors"]["model.norm.weight"]["layout"] = {"split": ["R"], "on": {"ep": [2]}}
    refused("merge new -o out", code=CHECK_FAILED, saying=["coloshard.json", "model.norm", "ep=2"])


@pytest.mark.parametrize("layout", ["", "--layout storage"])
def test_a_written_layout_gives_the_same_plan(mixture, layout):
    first = report(f"plan mixture --mesh {EVEN} {layout} --write-layout written.json")
    again = report(f"plan mixture --mesh {EVEN} --layout written.json")
    assert again == first | {"layout": "custom"}


def test_an_override_keeps_its_stage_and_its_expert_unless_it_says_where(mixture):
    by_rules = listed(f"plan mixture --mesh {EVEN}")
    rules = {
        "*.down_proj.weight": ["R", "R"],
        "*.q_proj.weight": {"split": ["S0", "R"], "on": {}},
        "model.norm.weight": {"split": ["R"], "on": {"pp": [0], "ep": [0, 1]}},
    }
    layout = write_layout(rules)
    for name, tensor in listed(f"plan mixture --mesh {EVEN}", layout).items():
        if "down_proj" in name:
            assert (tensor["split"], tensor["on"]) == (["R", "R"], by_rules[name]["on"])
        assert ("on" in tensor) == ("q_proj" not in name)
    run(f"distribute mixture --mesh {EVEN} -o out", layout)
    holders = [rank for rank in range(16) if "model.norm.weight" in shards.boxes_of("out", rank)]
    assert holders == list(range(8))
    assert_merges_back("out", mixture)


def test_plan_shows_places_replicas_and_a_grid_for_each_stage(mixture):
    slicer = Slicer(mixture)
    text = run(f"plan mixture --mesh {EVEN}").stdout
    rows = {line.split()[0]: line for line in text.splitlines() if line.strip()}
    assert "pp 0-1 ep 0-1" in rows["model.layers.*.mlp.experts.*.up_proj.weight"]
    assert "replicated over tp" in rows["model.layers.*.mlp.gate.weight"]
    assert "replicated" not in rows["lm_head.weight"]
    assert_mentions(text, "pp 1: layer", "dp 1 ep 1", f"experts 0-{(slicer.experts - 1) // 2}")
    assert all(f"| rank {rank} " in text for rank in range(EVEN.size))
    for name, tensor in listed(f"plan mixture --mesh {EVEN}").items():
        is_split = name.endswith(("_proj.weight", "embed_tokens.weight", "lm_head.weight"))
        assert tensor["replicated_over_tp"] == (not is_split), name


def test_heads_that_tp_cannot_split_are_refused_with_the_sizes_that_can(llama):
    refused("plan llama --mesh pp=2,dp=2,tp=5", code=WRONG_USAGE, saying=["tp=5", "dp=5,tp=2"])


@pytest.mark.mpi
@pytest.mark.parametrize(
    ("family", "mesh", "way"),
    [
        ("qwen3_moe", Mesh(pp=2, ep=2, tp=2), "shared"),
        ("gpt_oss", Mesh(pp=2, dp=2, ep=2), "own files"),
        ("gemma2", Mesh(pp=3, tp=2), "root"),
    ],
    ids=str,
)
def test_ranks_load_their_local_tensors_and_save_what_one_process_writes(saved, family, mesh, way):
    run("merge", saved(family), "--dtype fp16 -o half")
    run(f"plan half --mesh {mesh} --write-layout layout.json")
    options = f"half --mesh {mesh} --layout layout.json"
    run("distribute", options, "-o matching")
    run("distribute", options, "--master -o alone")
    source = "matching" if way == "own files" else "half"
    probe = [BUILD / "bin" / "shard_probe", source, mesh, "layout.json", way, 40000, "out"]
    subprocess.run([*map(str, mpirun(mesh.size) + probe)], check=True, timeout=HANG_SECONDS)

    whole = load_file("half/model.safetensors")
    slicer, names = Slicer("half", "lm_head.weight" not in whole), listed("inspect half")
    for rank in range(mesh.size):
        local = [
            whole[name].numpy()[np.ix_(*slicer(name, list(whole[name].shape), mesh, rank))]
            for name in names
        ]
        masters = [tensor.astype(np.float32) for tensor in local]
        assert Path(f"out-{rank}.raw").read_bytes() == b"".join(
            map(np.ndarray.tobytes, local + masters)
        )
    assert snapshot("out") == snapshot("alone")


@pytest.mark.mpi
def test_ranks_make_the_same_new_and_compressed_weights_as_one_process(mixture):
    job = "distribute mixture/config.json --init --mesh pp=2,ep=2 --compress -o"
    run(job, "alone")
    run(job, "ranks", under=mpirun(4))
    assert snapshot("ranks") == snapshot("alone")
    run("distribute mixture/config.json --init --mesh 1 -o whole")
    run("diff ranks whole")


@pytest.mark.mpi
def test_colotrain_loads_them_and_refuses_to_train_on_those_axes(llama):
    np.random.default_rng(0).integers(0, 101, 200, dtype="<u2").tofile("tokens.bin")
    job = "--data tokens.bin --device cpu --seq-len 8 --steps 2 --global-batch 2 --no-save"
    run("distribute llama --mesh pp=2 -o staged", write_layout({"*.norm.weight": ["R"]}))
    assert "pass --layout" in run("plan staged --mesh 2").stderr
    assert report("--model staged --out a", job, program=COLOTRAIN)["mesh"] == Mesh(dp=2)._asdict()
    train("--model llama --mesh 2 --out b", job)
    notes = train("--model staged --mesh 1 --out one", job).stderr
    assert "custom layout is not carried over\n" in notes
    assert [line["loss"] for line in metrics("a")] == [line["loss"] for line in metrics("b")]
    for axis in ["pp=2", "ep=2"]:
        line = f"--model staged --mesh {axis} --out c {job}"
        refused(line, program=COLOTRAIN, code=WRONG_USAGE, saying=[axis, "dp and tp"])
