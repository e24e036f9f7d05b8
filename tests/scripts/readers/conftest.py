import pytest


@pytest.fixture
def prepare_content(tmp_path, prepare_training_file):
    """Returns a function that writes text or bytes to a file, and reads it as `train --target=price` does."""

    def write_and_prepare(content, *arguments, name="houses.csv"):
        if isinstance(content, str):
            content = content.encode()
        path = tmp_path / name
        path.write_bytes(content)
        return prepare_training_file(path, "--target=price", *arguments)

    return write_and_prepare
