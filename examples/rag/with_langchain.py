"""Index a folder of text files with LangChain: python with_langchain.py FOLDER QUESTION"""

import os
import sys
from pathlib import Path

from langchain_core.documents import Document
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import OpenAIEmbeddings

folder, question = sys.argv[1:]

embeddings = OpenAIEmbeddings(
    model="text-embedding-3-small",
    base_url=os.environ.get("CARPOOL_URL", "http://127.0.0.1:8400") + "/v1",
    api_key=os.environ.get("CARPOOL_API_KEY", "unused"),
)

# Cut at paragraphs, so that an edit changes only its own chunk.
chunks = [
    Document(paragraph.strip(), metadata={"file_name": path.name})
    for path in sorted(Path(folder).glob("*.txt"))
    for paragraph in path.read_text(encoding="utf-8").split("\n\n")
    if paragraph.strip()
]
store = InMemoryVectorStore.from_documents(chunks, embeddings)

(best,) = store.similarity_search(question, k=1)
print(f"Indexed {len(chunks)} chunks. Best match: {best.metadata['file_name']}")
