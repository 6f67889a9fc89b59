"""Convert external dataset formats to records. `formats.FORMATS` lists the formats."""
