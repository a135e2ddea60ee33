"""The web page. Each module in `views` turns a run into JSON, which its namesake in `static/views`
draws. `server` serves both, and `report` packs both into one HTML file.

There is no build step. `static/refresh.js` puts new content on the page, `static/page.js` makes
every link, and uPlot draws the charts. The tests use the Chromium on PATH, or the one that CHROMIUM
names. `python -m tools.screenshot` regenerates the manual's picture.
"""
