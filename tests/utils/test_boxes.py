from irvg_mm.utils.boxes import compute_box_iou

BOX, DISJOINT_BOX = (0, 0, 10, 10), (20, 20, 30, 30)


def test_compute_box_iou_matches_known_values():
    assert compute_box_iou(BOX, (5, 5, 15, 15)) == 25 / 175
    assert compute_box_iou(BOX, BOX) == 1
    assert compute_box_iou(BOX, DISJOINT_BOX) == compute_box_iou((1, 1, 1, 1), (1, 1, 1, 1)) == 0
