# openapi-python-client generate --path openapi/openapi.json --config openapi/python-client.yaml
package_name_override: segserve_client
project_name_override: segserve-client
post_hooks:
  # The generator parses every reply of an operation in one way, and /segment gives a file or JSON.
  - >-
    python3 -c "import pathlib;
    [path.write_bytes(path.read_bytes().replace(b'_200(response.json())',
    b'_200(response.json() if \"json\" in response.headers[\"content-type\"] else response.content)'))
    for path in pathlib.Path().rglob('segment_segment_post.py')]"
