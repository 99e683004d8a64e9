"""Find every product under a directory, for a batch, and report the rasters that belong to none."""

import posixpath
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from ...errors import SiupanError, SiupanWarning
from . import generic
from .bundles import build_bundles, read_products, read_stac_items
from .filename_tokens import is_auxiliary
from .image_files import is_image, list_image_assets, list_unused_formats
from .listing import (
    ProductFile,
    Skipped,
    get_common_directory,
    is_archive,
    is_extracted,
    list_files,
)
from .loader import list_unexpected_files
from .product import IMAGE_SUFFIXES, Product, format_skipped


@dataclass(eq=False)
class _Directory:
    path: Path
    files: list[ProductFile] = field(default_factory=list)  # without those of `children`
    children: dict[str, "_Directory"] = field(default_factory=dict)
    # The products for which this is the deepest directory that contains all their metadata.
    scenes: list[Product] = field(default_factory=list)

    def get_descendant(self, path: str) -> "_Directory":
        """Return the directory at `path`, after adding it if necessary."""
        node = self
        for name in Path(path).parts[len(self.path.parts) :]:
            if name not in node.children:
                node.children[name] = _Directory(node.path / name)
            node = node.children[name]
        return node

    def walk_files(self) -> Iterator[ProductFile]:
        yield from self.files
        for child in self.children.values():
            yield from child.walk_files()

    @cached_property
    def images(self) -> list[ProductFile]:
        return list(filter(is_image, self.walk_files()))

    @cached_property
    def has_pair(self) -> bool:
        """Whether the images form a scene. This opens them, so it is evaluated only if needed."""
        return generic.has_pair(self.images)


class _Found(NamedTuple):
    """The products under a directory."""

    described: list[Path]  # metadata files, and directories with the metadata of one scene
    archives: list[Path]
    plain: list[_Directory]  # of images without metadata
    loose_images: list[ProductFile]  # in none of the above


def find_products(directory: Path, excluded_directory: Path | None = None) -> dict[str, Path]:
    """Return the path of each product under `directory`, by a unique stem for its output file.

    A warning names each raster, archive or directory that is part of no product.
    """
    if ".." in directory.parts:  # the paths that metadata files refer to are normalized
        directory = directory.resolve()
    files, skipped = list_files(directory, excluded_directory)
    search = _Search(directory, files, skipped)
    found = search.find_all()
    for parent, group in sorted(_group_by_directory(search.list_skipped(found)).items()):
        message = f"In '{parent}', the batch ignores {format_skipped(group, f'{parent}/')}."
        warnings.warn(message, SiupanWarning, stacklevel=2)

    paths: dict[str, Path] = {}
    used_names: set[str] = set()
    for path in sorted(found):
        is_root = path == directory
        relative = path.resolve().name if is_root else path.relative_to(directory).as_posix()
        name = stem = _make_stem(relative, is_directory=path.is_dir()) or "scene"
        count = 1
        while name.casefold() in used_names:
            count += 1
            name = f"{stem}-{count}"
        used_names.add(name.casefold())
        paths[name] = path
    return paths


class _Search:
    """A search of the tree at `root`, whose recursive listing is `files`."""

    def __init__(self, root: Path, files: Sequence[ProductFile], skipped: Skipped) -> None:
        self._root, self._files, self._skipped = _Directory(root), files, skipped
        self._scenes: list[Product] = []
        for file in files:
            self._root.get_descendant(posixpath.dirname(file.path)).files.append(file)

    def find_all(self) -> set[Path]:
        products = read_products(self._files)
        self._scenes = build_bundles(products)
        roots = {(scene.acquisition[1:3], self._add_scene(scene)) for scene in self._scenes}
        used_paths = {file.path for scene in self._scenes for file in scene.metadata}
        # A product without a PAN is included, so that the batch reports its error, unless it was
        # delivered with a bundle of the same sensor and time, as a pansharpened version may be.
        for product in products:
            if (path := product.metadata[0].path) in used_paths:
                continue
            self._scenes.append(product)
            keys = ((product.acquisition[1:3], parent) for parent in Path(path).parents[:2])
            if product.error_message and not roots.isdisjoint(keys):
                self._skipped[path] = "an unusable version of another product"
            else:
                self._add_scene(product)
        described, archives, plain, _ = self._search_directory(self._root)
        return {*described, *archives, *(directory.path for directory in plain)}

    def list_skipped(self, found: set[Path]) -> Skipped:
        """Return what none of the products at `found` reads, or reports when it is opened."""
        files, surrounding = list[ProductFile](), list[ProductFile]()
        queue = [(self._root, False)]
        for directory, has_scene in queue:
            if directory.path not in found:
                has_scene = has_scene or bool(directory.scenes)
                others = (file for file in directory.files if Path(file.path) not in found)
                (surrounding if has_scene else files).extend(others)
                queue += [(child, has_scene) for child in directory.children.values()]
        used = {path for scene in self._scenes for asset in scene.assets for path in asset.paths}
        images = (file.path for file in filter(is_image, files) if file.path not in used)
        skipped = dict.fromkeys(images, "not part of a scene with a PAN and an MS")
        skipped |= list_unused_formats(files)
        return skipped | list_unexpected_files(surrounding, self._scenes) | self._skipped

    def _add_scene(self, product: Product) -> Path:
        root = get_common_directory(file.path for file in product.metadata)
        directory = self._root.get_descendant(root)
        directory.scenes.append(product)
        return directory.path

    def _search_directory(self, directory: _Directory, in_product: bool = False) -> _Found:
        """`in_product` is set below a scene, whose other rasters are not products."""
        if not directory.scenes and not in_product:
            for item in read_stac_items(directory.files):
                if item.error_message:
                    self._skipped[item.metadata[0].path] = "a STAC item without local images"
                else:
                    directory.scenes.append(item)
                    self._scenes.append(item)
        scenes, depth = directory.scenes, len(directory.path.parts)
        paths = [file.path for scene in scenes for file in scene.metadata]
        paths += [path for scene in scenes for asset in scene.assets for path in asset.paths]
        owned = {name for path in paths for name in Path(path).parts[depth : depth + 1]}
        described, archives, plain = list[Path](), list[Path](), list[_Directory]()
        loose_images = list(filter(is_image, directory.files))
        has_images = len(loose_images) > 1 and not scenes
        for name, child in directory.children.items():
            nested = self._search_directory(child, in_product or name in owned)
            if is_auxiliary({name.lower()}):  # "cloud" may contain masks, or a cloudy scene
                complete = [] if has_images else _select_complete(nested.plain)
                nested = nested._replace(plain=complete, loose_images=[])
            described += nested.described
            archives += nested.archives
            plain += nested.plain
            loose_images += nested.loose_images

        if len(scenes) == 1 and not (described or archives or (plain := _select_complete(plain))):
            described = [directory.path]
        elif scenes:
            described += [Path(scene.metadata[0].path) for scene in scenes]
        elif not (described or in_product):
            plain = _group_images(directory, plain, loose_images)
        for path in filter(is_archive, (Path(file.path) for file in directory.files)):
            if is_extracted(path, IMAGE_SUFFIXES):
                self._skipped[path.as_posix()] = "already extracted"
            else:
                archives.append(path)
        is_used = scenes or in_product or directory in plain
        return _Found(described, archives, plain, [] if is_used else loose_images)


def _select_complete(directories: Iterable[_Directory]) -> list[_Directory]:
    return [directory for directory in directories if directory.has_pair]


def _group_images(
    directory: _Directory, nested: list[_Directory], loose_images: list[ProductFile]
) -> list[_Directory]:
    """Return the scenes in `directory`, given its `nested` directories of several images."""
    if not nested:
        return [directory] if len(loose_images) > 1 else []
    # Two complete subdirectories show that the others are scenes too, without opening them all.
    first_complete = list(islice((other for other in nested if other.has_pair), 2))
    if len(first_complete) > 1 and not generic.has_pair(loose_images):
        return nested
    complete = _select_complete(nested)
    inner_paths = {file.path for other in complete for file in other.images}
    outer = [
        file for file in generic.drop_auxiliary(directory.images) if file.path not in inner_paths
    ]
    if generic.has_pair(outer):
        return [directory, *complete]
    with suppress(SiupanError):  # an MS with several pixel sizes also looks like a complete scene
        if complete and outer:
            assets, _ = generic.select_pair("", list_image_assets(directory.images))
            if not any(asset.role != "ms" and asset.paths[0] in inner_paths for asset in assets):
                return [directory]
    return nested


def _group_by_directory(skipped: Skipped) -> dict[str, Skipped]:
    groups: dict[str, Skipped] = defaultdict(dict)
    for path, reason in skipped.items():
        groups[posixpath.dirname(path)][path] = reason
    return groups


def _make_stem(path: str, is_directory: bool = False) -> str:
    """Strip format suffixes from `path`, and replace characters that do not suit a file name."""
    suffix = r"\.SAFE$" if is_directory else r"(\.SAFE|\.tar|_MTL)?\.\w+$"
    return re.sub(r"[^\w.+-]+", "_", re.sub(suffix, "", path, flags=re.IGNORECASE)).strip("._")
