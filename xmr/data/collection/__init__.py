"""The items that a model name serves, independent of any model version.

collections/NAME/items.lance   one row for each id; see `rows`
collections/NAME/images/KEY    original image files, by content hash
collections/NAME/head.json     the last acknowledged version, to detect a lost commit
"""
