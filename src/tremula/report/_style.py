"""The page's style sheet."""

STYLE = """
:root { color-scheme: light dark; --text: #1c2330; --faint: #586174; --page: #fff;
  --panel: #f3f5f8; --line: #dce0e8; --forward: #2166ac; --backward: #b35806;
  --both: #6a51a3; --update: #1b7837; --check: #586174 }
@media (prefers-color-scheme: dark) {
  :root { --text: #e4e8f0; --faint: #a2abbd; --page: #14181f; --panel: #1f2530; --line: #333c4c }
}
* { box-sizing: border-box }
body { margin: 0 auto; padding: 1.5rem 1rem 4rem; max-width: 66rem; color: var(--text);
  background: var(--page); font: 15px/1.45 system-ui, sans-serif }
h1 { margin: 0; font-size: 1.7rem; overflow-wrap: anywhere }
h2 { margin: 2.2rem 0 .6rem; font-size: 1.2rem }
h3 { margin: 1.4rem 0 .4rem; font-size: 1rem }
nav { display: flex; flex-wrap: wrap; gap: .2rem 1.1rem; margin: 1rem 0 }
.note { margin: .5rem 0; color: var(--faint); font-size: .88rem }
dl { display: grid; margin: 0 } dt { color: var(--faint) } dd { margin: 0 }
.cards { grid-template-columns: repeat(auto-fit, minmax(9.5rem, 1fr)); gap: .6rem }
.cards div { padding: .6rem .8rem; border-radius: 6px; background: var(--panel) }
.cards dt { font-size: .85rem } .cards dd { font-size: 1.2rem; font-weight: 600 }
.pairs { grid-template-columns: repeat(auto-fill, minmax(18rem, 1fr)); gap: 0 2rem }
.pairs div { display: flex; justify-content: space-between; gap: 1rem; padding: .3rem 0;
  border-bottom: 1px solid var(--line) }
.pairs dd { text-align: right; overflow-wrap: anywhere }
.scroll { overflow-x: auto }
table { width: 100%; min-width: 36rem; border-collapse: collapse }
th, td { padding: .3rem 1rem .3rem 0; border-bottom: 1px solid var(--line); text-align: left;
  vertical-align: top }
th { color: var(--faint); font-size: .85rem }
code { font-size: .88rem; overflow-wrap: anywhere }
.number { text-align: right; white-space: nowrap; font-variant-numeric: tabular-nums }
.share { display: flex; align-items: center; justify-content: end; gap: .4rem }
.share span + span { width: 3.6rem }
.bar { width: 8rem; height: .6rem; background: var(--panel) }
.bar i { display: block; height: 100%; background: var(--forward) }
.lanes { display: grid; grid-template-columns: max-content 1fr; gap: 3px .8rem;
  align-items: center; min-width: 40rem }
.lane { position: relative; height: 1.7rem; background: var(--panel); overflow: hidden }
.lane b { position: absolute; height: 100%; min-width: 1px; overflow: hidden; color: #fff;
  font: .72rem/1.7rem system-ui, sans-serif; text-align: center;
  box-shadow: inset -1px 0 #fff8 }
.axis { display: flex; justify-content: space-between; color: var(--faint); font-size: .8rem }
.legend { display: flex; flex-wrap: wrap; gap: .2rem 1rem; font-size: .85rem }
.legend b { display: inline-block; width: .75rem; height: .75rem; margin-right: .3rem }
.forward { background: var(--forward) } .backward { background: var(--backward) }
.both { background: var(--both) } .update { background: var(--update) }
.check { background: var(--check) }
summary { padding: .2rem 0; cursor: pointer }
pre { max-height: 30rem; margin: .3rem 0; padding: .7rem; overflow: auto; font-size: .8rem;
  background: var(--panel) }
"""
