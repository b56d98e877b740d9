"""The export's README.md."""

from dataclasses import replace

from huggingface_hub import ModelCard

from clusterq_ptq.model_card import model_card
from clusterq_ptq.spec.export_folder import files_of_export, signed
from clusterq_ptq.spec.report import CalibrationReport, QualityReport, Report, SourceReport

REPORT = Report(
    model="lab/base",
    source=SourceReport(revision="c0ffee", license="other", license_name="lab: v2"),
    recipe="w4a16",
    export_dir="/home/alice/out dir",
    serve_command="vllm serve '/home/alice/out dir' --dtype=bfloat16",
    calibration=CalibrationReport(dataset="lab/news", samples=8, seq_len=64),
    quality=QualityReport(kl=0.04, kl_stderr=0.003, tokens=512, dataset="lab/news"),
)


def test_the_hub_reads_the_card_and_it_says_how_the_export_was_made():
    card = ModelCard(model_card(REPORT))
    assert (card.data.base_model, card.data.license, card.data.license_name) == (
        ["lab/base"],
        "other",
        "lab: v2",
    )
    for fact in (
        "c0ffee",
        "w4a16",
        "8 samples of lab/news",
        "0.0400 ± 0.0030",
        "vllm serve . --dtype=bfloat16",
    ):
        assert fact in card.text


def test_the_hub_does_not_list_a_merged_adapter_as_a_quantization_of_its_base():
    for adapter, expected in [
        (None, (["lab/base"], "quantized")),
        ("/runs/bot", (["lab/base"], "finetune")),
        ("lab/bot", (["lab/bot"], "quantized")),
    ]:
        report = replace(REPORT, source=SourceReport(base_model="lab/base", adapter=adapter))
        data = ModelCard(model_card(report)).data
        assert (data.base_model, data.base_model_relation) == expected


def test_the_card_names_no_local_folder_and_shows_names_as_text():
    local = replace(
        REPORT,
        model="/home/alice/runs/<b>|x",
        source=SourceReport(base_model="/home/alice/base", adapter="/home/alice/runs/<b>|x"),
        recipe="/home/alice/mine.yaml",
        calibration=replace(REPORT.calibration, dataset="/home/alice/patients.jsonl"),
        quality=replace(REPORT.quality, dataset="/home/alice/held.jsonl"),
    )
    card = ModelCard(model_card(local))
    assert "alice" not in card.content
    assert card.data.base_model is None
    assert r"| Merged adapter | \<b\>\|x |" in card.text


def test_overwriting_an_export_deletes_its_card_only_if_nobody_has_edited_it(tmp_path):
    card = signed(model_card(REPORT).encode())
    for content, is_ours in (
        (card, True),
        (b"Notes\n" + card, False),
        (card + b"Notes\n", False),
        (b"", False),
    ):
        (tmp_path / "README.md").write_bytes(content)
        assert ("README.md" in files_of_export(tmp_path)) == is_ours
