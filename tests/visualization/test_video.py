import av
import numpy as np
from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc

from irvg_mm.utils.video_io import VideoFrame, read_frames
from irvg_mm.visualization.video import _draw_boxes, open_video_writer


def test_video_writer_tags_and_preserves_colors(tmp_path):
    path, color = tmp_path / 'a.mp4', (30, 40, 220)
    with open_video_writer(path, 'input.mp4') as write_frame:
        write_frame(VideoFrame(0, 0, np.full((48, 64, 3), color, np.uint8)), [])
    with av.open(str(path)) as container:
        frame = next(container.decode(video=0))
    assert (frame.colorspace, frame.color_range) == (Colorspace.ITU709, ColorRange.MPEG)
    assert (frame.color_primaries, frame.color_trc) == (ColorPrimaries.BT709, ColorTrc.BT709)
    np.testing.assert_allclose(next(read_frames(path, 0)).pixels[24, 32], color, atol=4)


def test_draw_boxes_keeps_labels_opaque_and_disjoint():
    lines = [{'text': 'a dog', 'boxes': [[40, 60, 200, 150]], 'scores': [0.9]}] * 3

    def draw_labels(lines):
        """Return the pixels, and a mask of those that do not depend on the background."""
        dark, light = (
            np.asarray(_draw_boxes(np.full((180, 240, 3), value, np.uint8), lines))
            for value in (0, 255)
        )
        return dark, (dark == light).all(axis=2)

    (single, single_mask), (triple, triple_mask) = draw_labels(lines[:1]), draw_labels(lines)
    label_area = np.s_[44:60, 40:100]
    assert single_mask[label_area].all()
    np.testing.assert_array_equal(triple[label_area], single[label_area])
    assert triple_mask[:, 40:100].all(axis=1).sum() >= 3 * 16
