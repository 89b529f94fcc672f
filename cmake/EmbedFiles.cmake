# Run as a script: writes OUTPUT, which holds a {"name", R"(text)"} initialiser for each header under FOLDER.
# FOLDER and the names are relative to ROOT.
file(GLOB_RECURSE files RELATIVE "${ROOT}" "${ROOT}/${FOLDER}/*.cuh" "${ROOT}/${FOLDER}/*.hpp")
set(entries "")
foreach(name IN LISTS files)
  file(READ "${ROOT}/${name}" text)
  string(APPEND entries "{\"${name}\", R\"embedded(${text})embedded\"},\n")
endforeach()
file(WRITE "${OUTPUT}" "${entries}")
