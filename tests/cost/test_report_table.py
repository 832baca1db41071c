from service.cli.report_table import print_report
from tests.support.gradients import autodiff, parse


def test_the_table_shows_the_figures_and_keeps_names_as_text(capsys):
    model = parse("main (float[n, 250] x) => (float[n, 250] y) { m = Neg(x)  y = Sin(m) }")
    model.graph.node[0].output[0] = model.graph.node[1].input[0] = "[red]\x1b[2J"
    print_report(autodiff(model, include=["curve"])["report"])
    printed = capsys.readouterr().out
    for expected in ("8.0 kB in 1 tensor", "fits a GC200", "n=8 (assumed)", "[red]\\x1b[2J", "float[n,250]", "0 bytes"):
        assert expected in printed
