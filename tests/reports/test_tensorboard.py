import pytest
from report_samples import at, full_report, hostile_report
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugin_util import markdown_to_safe_html

from phantomgrad._report import tensorboard
from phantomgrad._report.model import Report, Term


def read_back(report, folder):
    tensorboard.write(report, folder)
    return EventAccumulator(str(folder)).Reload()


def test_silent_term_shows_zero_beside_its_gradient_norm(tmp_path):
    events = read_back(full_report(), tmp_path / "runs" / "first")
    values, norms = (
        events.Scalars(f"term losses.py:14/{tag}") for tag in ("value", "gradient_norm")
    )
    assert [(event.step, event.value) for event in values] == [(0, 0), (1, 0), (700, 0), (1999, 0)]
    assert [event.value for event in norms] == [3, 4, 703, 2002]
    assert events.Scalars("term train.py:52/value")[1].value == pytest.approx(1)


def test_terms_from_one_line_get_a_chart_each(tmp_path):
    terms = tuple(Term(value=value, norm=1.0, location=at()) for value in (1.0, 2.0))
    events = read_back(Report(terms=terms), tmp_path)
    assert events.Scalars("term losses.py:14/value")[0].value == 1
    assert events.Scalars("term losses.py:14 #2/value")[0].value == 2


def test_markup_stays_text_on_the_dashboard(tmp_path):
    events = read_back(hostile_report(), tmp_path)
    page = markdown_to_safe_html(events.Tensors("phantomgrad/report")[0].tensor_proto.string_val[0])
    assert "&lt;img src=x" in page
    assert "<img" not in page
    assert "<a" not in page
    assert all(tag.isprintable() for tag in events.Tags()["scalars"])
