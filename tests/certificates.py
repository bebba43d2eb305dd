import trustme


def issue(folder, name, authority=None):
    """The files of a certificate, by default from a new authority. They replace any that the folder has."""
    folder.mkdir(exist_ok=True)
    authority, files = authority or trustme.CA(), {kind: folder / f"{kind}.pem" for kind in ("cert", "key", "ca")}
    certificate = authority.issue_cert(name)
    blobs = certificate.cert_chain_pems[0], certificate.private_key_pem, authority.cert_pem
    for kind, blob in zip(files, blobs, strict=True):
        blob.write_to_path(files[kind])
    return files
