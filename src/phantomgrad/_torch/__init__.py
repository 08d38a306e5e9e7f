"""Every use of a private torch API, so that an upgrade has one place to break."""
