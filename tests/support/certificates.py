import subprocess


def self_signed(folder, name="tls"):
    """A certificate for 127.0.0.1, and its key."""
    files = folder / f"{name}.crt", folder / f"{name}.key"
    options = "req -x509 -nodes -newkey rsa:2048 -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    command = ["openssl", *options.split(), "-out", files[0], "-keyout", files[1]]
    subprocess.run(command, check=True, capture_output=True)
    return files
