import numpy as np
from PIL import Image

from tests.data.sources.reading import read_source
from xmr.data.sources import demo


def test_the_list_has_every_single_character_emoji():
    listed = list(demo.list_emoji())
    assert len({emoji.code for emoji in listed}) == len(listed) == 1391
    assert (len({emoji.group for emoji in listed}), len({emoji.subgroup for emoji in listed})) == (9, 96)


def test_the_catalogue_is_an_ordinary_one_of_whole_coloured_pictures(tmp_path, monkeypatch):
    some = [emoji for emoji in demo.list_emoji() if emoji.name in ("giraffe", "red heart", "copyright")]
    monkeypatch.setattr(demo, "list_emoji", lambda: some)
    items = {item.texts[0]: item for item in read_source(demo.write_catalogue(tmp_path)).items}
    assert items["giraffe"].labels == ["Animals & Nature", "animal-mammal"]
    for item in items.values():
        pixels = np.asarray(Image.open(item.image_uris[0]))
        assert pixels.min() == 0
        assert pixels[[0, -1]].min() == pixels[:, [0, -1]].min() == 255
    red, green, blue = Image.open(items["red heart"].image_uris[0]).getpixel((112, 112))
    assert red > 2 * max(green, blue)
