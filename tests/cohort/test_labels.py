import numpy as np
import pytest
from helpers.studies import get_input_error_message
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from torchfos.cohort.labels import OutcomeDefinition, choose_classes


@pytest.mark.parametrize(
    ("labels", "requested", "expected"),
    [
        ([0, 1, 1], {}, (1, 0, [0, 1, 2], [False, True, True])),
        ([0.0, 1.0, None], {"negative": 1}, (0.0, 1.0, [0, 1], [True, False])),
        ([True, False], {}, (True, False, [0, 1], [True, False])),
        (["FALSE", "TRUE"], {}, ("TRUE", "FALSE", [0, 1], [False, True])),
        ([2, 1], {"positive": "2"}, (2, 1, [0, 1], [True, False])),
        (["7", "007"], {"positive": "007"}, ("007", "7", [0, 1], [False, True])),
        (
            ["CN", "MCI", "AD"],
            {"positive": "ad", "negative": "CN"},
            ("AD", "CN", [0, 2], [False, True]),
        ),
    ],
)
def test_two_classes_are_chosen(labels, requested, expected):
    labeled = choose_classes(np.array(labels, object), **requested)
    negative, positive = labeled.definition.classes
    assert (positive, negative, list(labeled.rows), list(labeled.values)) == expected


@pytest.mark.parametrize(
    ("requested", "classes", "values"),
    [
        ({}, ["control", "left", "right"], [1, 0, 2, 0]),
        ({"classes": ["RIGHT", "control", "left"]}, ["right", "control", "left"], [2, 1, 0, 1]),
        ({"positive": ["left", "right"]}, ["control", "left+right"], [1, 0, 1, 0]),
        ({"classes": [["left", "right"], "control"]}, ["left+right", "control"], [0, 1, 0, 1]),
    ],
)
def test_classes_are_ordered_and_pooled(requested, classes, values):
    labels = np.array(["left", "control", None, "right", "control"], object)
    labeled = choose_classes(labels, **requested)
    assert (labeled.definition.classes, list(labeled.values)) == (classes, values)
    assert list(labeled.rows) == [0, 1, 3, 4]


@pytest.mark.parametrize(
    ("labels", "requested", "cause"),
    [
        (["AD", "AD", None], {"positive": "AD"}, "only one class, AD (2)"),
        (["AD", "CN"], {}, "say which class is `positive`"),
        ([1, 2], {}, "say which class is `positive`"),
        (["AD", "CN"], {"positive": "ADD"}, "did you mean 'AD'"),
        (["AD", "CN", "MCI"], {"positive": "AD"}, "say which is `negative`"),
        (["AD", "CN"], {"positive": "AD", "negative": "ad"}, "are both 'AD'"),
        (["AD", "CN", "MCI"], {"classes": ["AD", ["CN", "AD"]]}, "`classes` repeats 'AD'"),
        (["AD", "CN", "MCI"], {"classes": ["AD"]}, "two or more"),
        (["AD", "CN", "MCI"], {"classes": ["AD", "CN"], "positive": "AD"}, "not both"),
        (list(range(40)), {}, "as `target`"),
    ],
)
def test_invalid_class_selection_is_rejected(labels, requested, cause):
    assert cause in get_input_error_message(choose_classes, np.array(labels, object), **requested)


def test_matching_ignores_unknown_labels():
    labeled = OutcomeDefinition(((0,), (1,))).match_subjects(np.array(["MCI", "1", None], object))
    assert (list(labeled.rows), list(labeled.values)) == ([1], [1])


SPELLINGS = [
    ["AD", "ad", " Ad "],
    ["mild CI", "MILD  CI"],
    [1, "1", 1.0, "true"],
    ["007"],
    [7, "7"],
]


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.lists(st.integers(-1, 4), min_size=2), st.data())
def test_classes_match_any_spelling_of_their_labels(codes, data):
    present = sorted(set(codes) - {-1})
    assume(len(present) >= 2)
    labels = np.array([None if code < 0 else SPELLINGS[code][0] for code in codes], object)
    chosen = data.draw(st.lists(st.sampled_from(present), min_size=2, unique=True))
    names = [data.draw(st.sampled_from(SPELLINGS[code])) for code in chosen]
    labeled = choose_classes(labels, classes=names)
    assert labeled.definition.classes == [SPELLINGS[code][0] for code in chosen]
    assert labeled.rows.tolist() == [row for row, code in enumerate(codes) if code in chosen]
    assert labeled.values.tolist() == [chosen.index(code) for code in codes if code in chosen]
