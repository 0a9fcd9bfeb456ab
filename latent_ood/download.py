"""Downloads a public dataset and verifies it."""

from latent_ood import cli
from latent_ood.data.downloads import SOURCES, download

EXAMPLES = """
Fetch the aerial images of the open-set study:
  %(prog)s ucmerced --out=DATA/ucmerced
"""


def main() -> None:
    parser = cli.Parser("download", __doc__, EXAMPLES)
    parser.add_argument("name", choices=SOURCES)
    parser.add_argument("--out", required=True, type=cli.folder, help="a new folder")
    parser.add_argument("--url", default="", help="a mirror, which is held to the same checksum")
    args = parser.parse_args()
    download(args.name, args.out, args.url)
    print(f"{args.name}: {args.out}")


if __name__ == "__main__":
    cli.run(main)
