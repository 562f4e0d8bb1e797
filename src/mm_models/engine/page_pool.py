"""Who owns which page of keys and values, and the prefix cache. It knows only numbers and names."""

from collections import OrderedDict

PAGE_SIZE = 16  # tokens
SPARE_PAGE = 0  # belongs to no sequence; the rows that pad a batch write there


class OutOfPagesError(Exception):
    pass


class PagePool:
    """Pages are shared by reference count. One that has names stays cached after use, until its room is needed.

    A name stands for one token with all that came before it, and leads to a page that holds that token's keys.
    """

    def __init__(self, num_pages: int, max_cached_pages: int | None = None) -> None:
        self.num_pages, self.max_cached_pages = num_pages, max_cached_pages
        self.references: dict[int, int] = {}  # of the pages in use
        self.cached: OrderedDict[int, None] = OrderedDict()  # unused but named, the least recently used first
        self.freed: list[int] = []  # taken before untouched ones, which cost a CPU no memory yet
        self.touched = 0
        self.named: dict[bytes, int] = {}
        self.names: dict[int, list[bytes]] = {}

    @property
    def available(self) -> int:
        return self.num_pages - len(self.references)

    def allocate(self, count: int) -> list[int]:
        if count > self.available:
            raise OutOfPagesError
        pages = []
        for _ in range(count):
            if not self.freed and self.touched < self.num_pages:
                self.touched += 1
                self.freed.append(SPARE_PAGE + self.touched)
            elif not self.freed:
                self.evict()
            pages.append(self.freed.pop())
        return self.share(pages)

    def share(self, pages: list[int]) -> list[int]:
        for page in pages:
            self.references[page] = self.references.get(page, 0) + 1
            self.cached.pop(page, None)
        return pages

    def release(self, pages: list[int]) -> None:
        for page in reversed(pages):  # a sequence's end is evicted before its beginning
            self.references[page] -= 1
            if not self.references[page]:
                del self.references[page]
                if page in self.names:
                    self.cached[page] = None
                else:
                    self.freed.append(page)

    def name(self, page: int, name: bytes) -> None:
        self.named[name] = page
        self.names.setdefault(page, []).append(name)

    def match(self, names: list[bytes], limit: int) -> tuple[list[int], int]:
        """The pages of the longest known prefix, and its length. Its last page may go on with other tokens."""
        pages, length = [], 0
        while length < limit and length % PAGE_SIZE == 0:
            ends = range(min(length + PAGE_SIZE, limit), length, -1)
            end = next((end for end in ends if names[end - 1] in self.named), None)
            if end is None:
                break
            pages.append(self.named[names[end - 1]])
            length = end
        return pages, length

    def trim(self) -> None:
        while self.max_cached_pages is not None and len(self.cached) > self.max_cached_pages:
            self.evict()

    def evict(self) -> None:
        page, _ = self.cached.popitem(last=False)
        for name in self.names.pop(page):
            if self.named.get(name) == page:
                del self.named[name]
        self.freed.append(page)


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)
