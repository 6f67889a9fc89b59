import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from irvg_mm.errors import InputError
from irvg_mm.records import photos
from irvg_mm.records.photos import ImageDecodeError, decode_image, read_photo

NOISE = np.random.default_rng(0).integers(0, 256, (24, 40, 3), np.uint8)


def test_read_photo_returns_contiguous_writable_bgr(tmp_path):
    Image.fromarray(NOISE).save(tmp_path / 'a.png')
    pixels = read_photo(tmp_path / 'a.png')
    assert np.array_equal(pixels, NOISE[..., ::-1])
    assert pixels.dtype == np.uint8 and pixels.flags.c_contiguous and pixels.flags.writeable


@pytest.mark.parametrize('suffix', ['.jpg', '.png', '.tif', '.webp'])
@pytest.mark.parametrize('orientation', range(1, 9))
def test_read_photo_applies_exif_orientation(tmp_path, suffix, orientation):
    path, exif = tmp_path / f'a{suffix}', Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(NOISE).save(path, exif=exif)
    with Image.open(path) as image:
        expected = np.asarray(ImageOps.exif_transpose(image))[..., ::-1]
        assert np.array_equal(read_photo(image), expected)
    assert expected.shape == ((24, 40, 3) if orientation < 5 else (40, 24, 3))
    assert np.array_equal(read_photo(path), expected)


@pytest.mark.parametrize(
    ('mode', 'color', 'name', 'options', 'bgr'),
    [
        ('1', 1, 'a.png', {}, [255] * 3),
        ('L', 90, 'a.png', {}, [90] * 3),
        ('LA', (0, 0), 'a.png', {}, [255] * 3),
        ('P', (10, 20, 30), 'a.gif', {}, [30, 20, 10]),
        ('P', (10, 20, 30), 'a.png', {'transparency': 0}, [255] * 3),
        ('RGB', (1, 2, 3), 'a.png', {'transparency': (1, 2, 3)}, [255] * 3),
        ('RGBA', (255, 0, 0, 51), 'a.png', {}, [204, 204, 255]),
        ('CMYK', (0, 255, 255, 0), 'a.jpg', {}, [0, 0, 255]),
        ('I;16', 90 * 257, 'a.png', {}, [90] * 3),
        ('I;16', 500, 'a.png', {'transparency': 500}, [255] * 3),
        ('I;16B', 90 * 256, 'a.tif', {}, [90] * 3),
        ('I', 90 * 257, 'a.pgm', {}, [90] * 3),
    ],
)
def test_read_photo_converts_every_mode(tmp_path, mode, color, name, options, bgr):
    Image.new(mode, (3, 2), color).save(tmp_path / name, **options)
    assert read_photo(tmp_path / name).tolist() == [[bgr] * 3] * 2


@pytest.mark.parametrize('suffix', ['.jpg', '.png', '.webp', '.bmp'])
def test_read_photo_rejects_truncated_file(tmp_path, suffix):
    path = tmp_path / f'a{suffix}'
    Image.fromarray(NOISE).save(path)
    path.write_bytes(path.read_bytes()[:-150])
    with pytest.raises(InputError, match=f'a{suffix}: .*corrupt'):
        read_photo(path)


def test_read_photo_reports_missing_or_unsupported_image(tmp_path):
    path = tmp_path / 'a.jpg'
    with pytest.raises(InputError, match=r'a\.jpg: cannot read the image: No such file'):
        read_photo(path)
    Image.fromarray(NOISE).save(path, 'EPS')
    with pytest.raises(InputError, match=r'a\.jpg: .*not an image in a known format'):
        read_photo(path)
    with pytest.raises(InputError, match=r'^<image>: floating-point'):
        read_photo(Image.new('F', (2, 2)))


@pytest.mark.parametrize('height', [photos.MAX_PIXELS // 10_000 + 1, 100_000])
@pytest.mark.filterwarnings('ignore::PIL.Image.DecompressionBombWarning')
def test_read_photo_checks_pixel_limit_before_decoding(tmp_path, height):
    (tmp_path / 'a.ppm').write_text(f'P6 10000 {height} 255\n')
    with pytest.raises(InputError, match=r'a\.ppm: .*over the limit of 175,000,000 pixels'):
        read_photo(tmp_path / 'a.ppm')


@pytest.mark.parametrize('bits', [8, 10, 12, 14, 16])
@pytest.mark.parametrize('name', ['a.png', 'a.tif'])
@pytest.mark.parametrize('channels', [1, 3])
def test_read_photo_rescales_by_effective_bit_depth(tmp_path, bits, name, channels):
    values = np.array([[2**bits - 1, 2 ** (bits - 2) - 1]], np.uint16)
    cv2.imwrite(str(tmp_path / name), np.dstack([values] * channels))
    assert read_photo(tmp_path / name).tolist() == [[[255] * 3, [63] * 3]]


def test_read_photo_accepts_bytes(tmp_path):
    Image.fromarray(NOISE).save(tmp_path / 'a.png')
    assert (read_photo((tmp_path / 'a.png').read_bytes()) == read_photo(tmp_path / 'a.png')).all()
    with pytest.raises(InputError, match='<bytes>: corrupt'):
        read_photo(b'words')


def test_read_photo_detects_heic_by_content(tmp_path):
    (tmp_path / 'a.jpg').write_bytes(b'\0\0\0\x18ftypheic\0\0\0\0mif1heic' + bytes(64))
    with pytest.raises(InputError, match='HEIC images are not supported; convert it'):
        read_photo(tmp_path / 'a.jpg')


@pytest.mark.parametrize('channels', [1, 3])
@pytest.mark.parametrize(
    ('rows', 'columns', 'background'),
    [([5], [5], 250), ([0, 9, 9, 70], [0, 3, 4, 99], 250), ([5, 5, 6, 6], [5, 6, 5, 6], 3)],
    ids=['one hot pixel', 'several', 'a small object'],
)
def test_read_photo_ignores_hot_pixels_for_bit_depth(tmp_path, channels, rows, columns, background):
    values = np.full((100, 100), 1000, np.uint16)
    values[rows, columns] = 60 * 1024
    cv2.imwrite(str(tmp_path / 'a.png'), np.dstack([values] * channels))
    pixels = read_photo(tmp_path / 'a.png')
    assert pixels[50, 50, 0] == background and pixels[rows, columns].min() >= 240


def test_decode_image_error_has_name_and_reason():
    with pytest.raises(ImageDecodeError) as caught:
        decode_image(b'text', None, 'upload.jpg')
    assert caught.value.name == 'upload.jpg' and caught.value.reason.startswith('corrupt')
