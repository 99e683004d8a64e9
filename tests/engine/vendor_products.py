"""Write small products in each vendor's layout, with only the metadata that the readers use."""

import json

from scenes import make_noise, make_rpcs, make_transform, write_raster

LOSSLESS_JP2_PROFILE = {"driver": "JP2OpenJPEG", "reversible": "YES", "quality": 100}
PAN, MS = make_noise(1, 64), make_noise(6, 16, seed=1)


def write_image(path, values, transform=None, **profile):
    path.parent.mkdir(parents=True, exist_ok=True)
    return write_raster(path, values, transform, **profile)


IMAGES = {
    "pan": (PAN, make_transform(1)),
    "ms": (MS[:4], make_transform(4)),
    "two bands": (MS[4:], make_transform(4)),
    **{band: (MS[band : band + 1], make_transform(4)) for band in range(4)},
    "left": (PAN[..., :40], make_transform(1)),
    "right": (PAN[..., 40:], make_transform(1, 40)),
    "coarse": (make_noise(2, 8), make_transform(8)),
    "oblique": (make_noise(1, 32), make_transform(2)),
    "distant pan": (PAN, make_transform(1, 9000)),
    "distant ms": (MS[:4], make_transform(4, 9000)),
    "sharpened": (make_noise(4, 64), make_transform(1)),
    "visual": (make_noise(3, 128, dtype="uint8"), make_transform(0.5)),
    "browse": (make_noise(3, 8, dtype="uint8"), make_transform(8)),
    "flags": (make_noise(1, 16) % 3, make_transform(4)),
    "dem": (make_noise(1, 16, dtype="float32"), make_transform(4)),
    "unreferenced": (make_noise(3, 10), None),
}


def write_images(directory, files):
    for name, image_key in files.items():
        write_image(directory / f"{name}.tif", *IMAGES[image_key])
    return directory


def write_text(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content, encoding="utf-8")
    return path


def format_xml(**children):
    return "".join(f"<{tag}>{value}</{tag}>" for tag, value in children.items())


def write_landsat_product(
    directory, spacecraft="LANDSAT_8", level="L1TP", rescaling="REFLECTANCE", scene="L"
):
    """Write the MTL as text, JSON and XML, and return the text file. Band n has the value n."""
    fields = {"PROCESSING_LEVEL": level, "SPACECRAFT_ID": spacecraft, "LANDSAT_PRODUCT_ID": scene}
    fields |= {"DATE_ACQUIRED": "2020-07-04", "SCENE_CENTER_TIME": "10:30:00.1234567Z"}
    fields |= {"SUN_ELEVATION": "30.0", "SUN_AZIMUTH": "140.5"}
    for number in range(1, 10):
        values = 0 * (make_noise(1, 31) if number == 8 else make_noise(1, 16)) + number
        values[0, 5, 5] = 0
        transform = make_transform(1, 0.5, 0.5) if number == 8 else make_transform(2)
        write_image(directory / f"{scene}_b{number}.tif".lower(), values, transform)
        fields[f"FILE_NAME_BAND_{number}"] = f"{scene}_B{number}.TIF"
        fields[f"{rescaling}_MULT_BAND_{number}"] = "2.0000E-05"
        fields[f"{rescaling}_ADD_BAND_{number}"] = "-0.100000"
    source = {"PROCESSING_LEVEL": "L1TP"}
    write_text(
        directory / f"{scene}_MTL.json", json.dumps({"FILE": {"PRODUCT": fields, "SOURCE": source}})
    )
    write_text(
        directory / f"{scene}_MTL.xml",
        format_xml(FILE=format_xml(PRODUCT=format_xml(**fields), SOURCE=format_xml(**source))),
    )
    lines = "".join(f'  {key} = "{value}"\n' for key, value in [*fields.items(), *source.items()])
    return write_text(
        directory / f"{scene}_MTL.txt", f"GROUP = FILE\n{lines}END_GROUP = FILE\nEND\n"
    )


def write_dimap_image(
    directory, spectral, band_sets, pixel_size, processing="BASIC", time="10:30:00.0Z"
):
    """Return a DIM file. `band_sets` maps band ids to values, which are split into two tiles."""
    files, measurements = "", ""
    for number, (ids, values) in enumerate(band_sets.items()):
        tile_size, tiles = values.shape[1] * 5 // 8, ""
        for row in (2, 1):
            name, top = f"IMG_{spectral}_{number}_R{row}C1.TIF", (row - 1) * tile_size
            write_image(
                directory / name,
                values[:, top : top + tile_size],
                make_transform(pixel_size, 0, top * pixel_size),
            )
            path = f'<DATA_FILE_PATH href="{name}"/>'
            tiles += f'<Data_File tile_R="{row}" tile_C="1">{path}</Data_File>'
        indexes = "".join(format_xml(Raster_Index=format_xml(BAND_ID=band)) for band in ids)
        files += format_xml(Data_Files=tiles + (indexes if len(band_sets) > 1 else ""))
    for gain, band in enumerate(sorted(band for ids in band_sets for band in ids), 1):
        wavelengths = format_xml(
            BAND_ID=band, MEASURE_UNIT="nanometer", MIN=100 * gain, MAX=100 * gain + 50
        )
        measurements += format_xml(
            Band_Spectral_Range=wavelengths,
            Band_Radiance=format_xml(BAND_ID=band, GAIN=gain, BIAS=0),
            Band_Solar_Irradiance=format_xml(BAND_ID=band, VALUE=1000),
        )
    channels = zip(("RED", "GREEN", "BLUE", "ALPHA"), next(iter(band_sets)), strict=False)
    geometry = "".join(
        format_xml(
            Located_Geometric_Values=format_xml(
                LOCATION_TYPE=name, SUN_ELEVATION=sun, SUN_AZIMUTH=140
            )
        )
        for name, sun in (("Top Center", 31), ("Center", 30))
    )
    content = '<METADATA_FORMAT version="2.15">DIMAP</METADATA_FORMAT>' + format_xml(
        SPECTRAL_PROCESSING=spectral,
        RADIOMETRIC_PROCESSING=processing,
        Data_Access=f'{files}<NTILES_SIZE nrows="{tile_size}" ncols="99"/>',
        Band_Display_Order=format_xml(**{f"{color}_CHANNEL": band for color, band in channels}),
        Special_Value=format_xml(SPECIAL_VALUE_TEXT="NODATA", SPECIAL_VALUE_COUNT=0),
        Band_Measurement_List=measurements,
        Use_Area=geometry,
        Strip=format_xml(
            MISSION="PHR", MISSION_INDEX="1A", IMAGING_DATE="2020-07-04", IMAGING_TIME=time
        ),
    )
    return write_text(directory / f"DIM_{directory.name}.XML", format_xml(Dimap_Document=content))


def write_airbus_product(directory, neo=False, view="1", **dimap_options):
    """Return the DIM files of a PAN and of an MS of four bands, or of Neo's six."""
    band_sets = {("B2", "B1", "B0", "B3"): MS[:4]}
    if neo:
        band_sets = {("R", "G", "B"): MS[:3], ("NIR", "RE", "DB"): MS[3:]}
    write_text(directory / "VOL_PHR.XML", "<Dimap_Document/>")
    return (
        write_dimap_image(directory / f"IMG_P_{view}", "P", {("P",): PAN}, 1, **dimap_options),
        write_dimap_image(directory / f"IMG_MS_{view}", "MS", band_sets, 4, **dimap_options),
    )


def write_imd(path, band_id, **overrides):
    fields = {"bandId": band_id, "panSharpenAlgorithm": "None", "radiometricEnhancement": "Off"}
    lines = [f"{key} = {json.dumps(value)};" for key, value in (fields | overrides).items()]
    for band in "P" if band_id == "P" else "BGRN":
        lines += [f"BEGIN_GROUP = BAND_{band}", "\tabsCalFactor = 1.0e-02;"]
        lines += ["\teffectiveBandwidth = 5.0e-02;", f"END_GROUP = BAND_{band}"]
    lines += ["BEGIN_GROUP = IMAGE_1", '\tsatId = "WV02";', "\tmeanSunEl =  30.0;"]
    lines += ["\tfirstLineTime = 2020-07-04T10:30:00.000000Z;", "END_GROUP = IMAGE_1", "END;"]
    return write_text(path, "\n".join(lines))


def write_til(path, column_offsets, rows, columns):
    """Return a TIL file for one row of tiles; `column_offsets` maps file names to offsets."""
    lines = [
        f"numTiles = {len(column_offsets)};",
        f"tileSizeX = {columns};",
        f"tileSizeY = {rows};",
    ]
    for index, (name, left) in enumerate(column_offsets.items(), 1):
        lines += [f"BEGIN_GROUP = TILE_{index}", f'\tfilename = "{name}";']
        lines += [f"\tULColOffset = {left};", f"\tLRColOffset = {left + columns - 1};"]
        lines += ["\tULRowOffset = 0;", f"\tLRRowOffset = {rows - 1};", f"END_GROUP = TILE_{index}"]
    return write_text(path, "\n".join([*lines, 'tileUnits = "Pixels";', "END;"]))


def write_maxar_product(directory, **overrides):
    """Return the IMD files of a PAN and an MS, each in two tiles that a TIL file lists."""
    headers = []
    for image_type, values, pixel_size in (("P", PAN, 1), ("M", MS[:4], 4)):
        stem = directory / image_type / f"20JUL04103000-{image_type}2AS-1_P001"
        half_width = 32 // pixel_size
        column_offsets = {f"{stem.name}_R1C1.TIF": 0, f"{stem.name}_R1C2.TIF": half_width}
        for name, left in column_offsets.items():
            write_image(
                stem.with_name(name),
                values[..., left : left + half_width],
                make_transform(pixel_size, left * pixel_size),
            )
        write_til(stem.with_suffix(".TIL"), column_offsets, 2 * half_width, half_width)
        headers.append(
            write_imd(stem.with_suffix(".IMD"), "P" if image_type == "P" else "MS1", **overrides)
        )
    return headers


def write_gaofen_product(directory):
    fields = format_xml(SatelliteID="GF2", SensorID="PMS1", CenterTime="2020-07-05 01:00:00")
    for image_type, values in (("PAN1", PAN), ("MSS1", MS[:4])):
        write_image(
            directory / f"GF2_PMS1_L1A-{image_type}.tiff", values, rpcs=make_rpcs(values.shape[1])
        )
        path = write_text(
            directory / f"GF2_PMS1_L1A-{image_type}.xml",
            format_xml(Product=fields + format_xml(SolarZenith=60)),
        )
    return path


SENTINEL2_PIXEL_SIZES = {
    **{"B01": 60, "B02": 10, "B03": 10, "B04": 10, "B05": 20, "B06": 20, "B07": 20},
    **{"B08": 10, "B8A": 20, "B09": 60, "B10": 60, "B11": 20, "B12": 20},
}


def write_sentinel2_product(directory, level="2A"):
    """Return the MTD file of a SAFE product. The band with index n has values from 1000 n."""
    image_files, band_metadata = "", ""
    for band_id, (band, native_size) in enumerate(SENTINEL2_PIXEL_SIZES.items()):
        for size in {native_size, 60} if level == "2A" else {native_size}:
            href = f"GRANULE/G/IMG_DATA/T_{band}" + (f"_{size}m" if level == "2A" else "")
            values = make_noise(1, 360 // size) + 1000 * band_id
            write_image(
                directory / f"{href}.jp2", values, make_transform(size), **LOSSLESS_JP2_PROFILE
            )
            image_files += format_xml(IMAGE_FILE=href)
        wavelengths = format_xml(
            MIN=390 + 100 * band_id, MAX=410 + 100 * band_id, CENTRAL=400 + 100 * band_id
        )
        band_metadata += (
            f'<Spectral_Information bandId="{band_id}">{format_xml(Wavelength=wavelengths)}'
        )
        band_metadata += "</Spectral_Information>"
        if level == "2A":
            band_metadata += f'<BOA_ADD_OFFSET band_id="{band_id}">-1000</BOA_ADD_OFFSET>'
    band_metadata += format_xml(**{"BOA_" * (level == "2A") + "QUANTIFICATION_VALUE": 10000})
    sun = format_xml(Mean_Sun_Angle=format_xml(ZENITH_ANGLE=60, AZIMUTH_ANGLE=140))
    write_text(directory / "GRANULE/G/MTD_TL.xml", format_xml(Tile=sun))
    content = f'<n1:Product xmlns:n1="urn:example">{image_files}{band_metadata}</n1:Product>'
    return write_text(directory / f"MTD_MSIL{level}.xml", content)


def write_stac_item(directory):
    """Return an item whose visual asset has smaller pixels than its PAN."""
    write_image(directory / "a.tif", PAN, make_transform(1))
    write_image(directory / "b.tif", MS[:2] + 1000, make_transform(4))
    write_image(directory / "c.tif", make_noise(3, 128, dtype="uint8"), make_transform(0.5))
    bands = [{"common_name": "red", "center_wavelength": 0.66}, {"common_name": "nir"}]
    assets = {
        "pan": {"href": "./a.tif", "roles": ["data"]},
        "ms": {
            "href": "ftp://example.invalid/scene/b.tif?token=1",
            "roles": ["data", "reflectance"],
            "eo:bands": bands,
            "raster:bands": [{"scale": 1e-4, "offset": -0.1}] * 2,
        },
        "visual": {"href": "c.tif", "roles": ["visual"]},
    }
    properties = {"datetime": "2020-07-04T10:30:00Z", "view:sun_elevation": 30}
    item = {"stac_version": "1.0.0", "id": "X_L2A", "properties": properties, "assets": assets}
    return write_text(directory / "item.json", json.dumps(item))
