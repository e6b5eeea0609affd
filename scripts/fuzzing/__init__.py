"""Feeds ptree's parsers with altered files, until something other than its own errors comes out."""
