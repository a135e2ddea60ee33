"""The web page. `views` turn a run into JSON, and `static/views` draw it, under the same names;
`server` serves both, and `report` packs both into one file."""
